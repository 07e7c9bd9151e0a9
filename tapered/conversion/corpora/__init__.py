"""What a conversion works on: running text, or the rows of a task. They differ in their batches and their objective."""
