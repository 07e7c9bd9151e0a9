"""The words with which the source is set writing, so that its text has many kinds and many subjects."""

import random

_SUBJECTS = """
ancient Egypt, the Roman Empire, the Middle Ages, the Second World War, the French Revolution, the Vikings,
the Cold War, the American Civil War, kings and queens, famous battles, explorers, inventors, presidents,
ancient Greece, myths, China, India, Japan, Brazil, Mexico, Canada, Russia, Germany, Italy, Spain, England, Scotland,
Australia, Africa, South America, Europe, Asia, the Middle East, cities, islands, rivers, mountains, deserts,
the oceans, the weather, volcanoes, the planets, the stars, space travel, atoms, metals, electricity, light, energy,
chemistry, physics, genes, evolution, the human body, diseases, medicine, mammals, birds, insects, fish, reptiles,
pets, trees, flowers, farming, fruit, vegetables, cooking, drinks, arithmetic, geometry, statistics, computers,
programming, the internet, cars, trains, ships, aircraft, buildings, tools, clothes, money, trade, companies, jobs,
the law, crime, elections, governments, religions, philosophy, psychology, languages, grammar, schools, families,
friendship, holidays, travel, the calendar, painters, composers, popular music, musical instruments, films,
television, the theatre, novelists, poetry, fairy tales, newspapers, football, baseball, tennis, the Olympic Games,
board games, video games, gardens, the home
"""
_NAMES = "Mary John Anna Thomas Sarah Henry Elizabeth James Maria David Alice Robert Yuki Ahmed Priya Carlos Chen Ivan"

_DOCUMENTS = (
    "",
    "{Subject}",
    "{Subject}\n\nFrom the encyclopedia\n\n",
    "The history of {subject}",
    "Facts about {subject}\n\n",
    "Questions and answers about {subject}\n\n",
    "When it comes to {subject},",
    "A new study of {subject}",
    "One of the best-known names in {subject} is",
    "In {year}, the",
    "In {year}, {name}",
    "{name} was born in {year} in",
    "The town was founded in {year} by",
    "Released in {recent_year}, the",
    "On {weekday}, officials in",
    "The {recent_year} season",
    "I have always been interested in {subject}.",
    "Step 1:",
    "def",
    "It was late in the evening when {name}",
    "Once upon a time,",
    "CHAPTER {number}.\n\n{name} had",
    '"Listen," {name} said.',
    '"Where have you been?"',
    "When I was a child, my",
    "The old man",
)
_REQUESTS = (
    "What is",
    "Who was",
    "Where is",
    "Which",
    "When did",
    "How many",
    "Why do",
    "How do I",
    "Can you",
    "I have a question about {subject}. What",
    "I have a question about {subject}. Who",
    "I have a question about {subject}. Which",
    "Speaking of {subject}, what is the",
    "Speaking of {subject}, where",
    "Tell me about {subject}.",
    "Give me some facts about {subject}.",
    "List some well-known names to do with {subject}.",
    "Explain {subject} to a child.",
    "Write a short story about {subject}.",
    "Write a",
    "Rewrite this sentence:",
    "Hello! I",
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def document_opening(draws: random.Random) -> str:
    """The first words of an article, a report, a story or a program. It may be empty, which leaves the model free."""
    return _filled(draws.choice(_DOCUMENTS), draws)


def request_opening(draws: random.Random) -> str:
    """What a user asks, or the first words of it."""
    return _filled(draws.choice(_REQUESTS), draws)


def _filled(form: str, draws: random.Random) -> str:
    subject = draws.choice(_SUBJECTS.split(",")).strip()
    return form.format(
        subject=subject,
        Subject=subject[0].upper() + subject[1:],
        name=draws.choice(_NAMES.split()),
        year=draws.randint(1750, 2000),
        recent_year=draws.randint(1960, 2020),
        weekday=draws.choice(_WEEKDAYS),
        number=draws.randint(1, 30),
    )
