"""Multimodal models side by side: perplexity on text, and their answers about some pictures that this draws."""

import argparse
from collections.abc import Iterator

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import tapered

from .measuring import hardware, table


def questions() -> Iterator[tuple[str, Image.Image, str]]:
    """What each picture shows, the picture, and what is asked."""
    pictures = [Image.new("RGB", (512, 512), "white") for _ in range(4)]
    circle, squares, word, triangle = map(ImageDraw.Draw, pictures)
    circle.ellipse((128, 128, 384, 384), "red")
    for left in (40, 200, 360):
        squares.rectangle((left, 200, left + 110, 310), "blue")
    word.text((256, 256), "STOP", "black", ImageFont.load_default(140), anchor="mm")
    triangle.polygon([(256, 90), (90, 400), (422, 400)], "green")
    shown = ("a red circle", "three blue squares", "the word STOP", "a green triangle")
    asked = (
        "What colour is the circle?",
        "How many squares are there?",
        "What does the text say?",
        "What shape is this?",
    )
    return zip(shown, pictures, asked, strict=True)


def answers(name: str) -> list[str]:
    processor = AutoProcessor.from_pretrained(name, trust_remote_code=True)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, trust_remote_code=True)
    written = []
    for _, picture, asked in questions():
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        written.append(repr(processor.decode(new, skip_special_tokens=True).strip()))
    return [f"{model.num_parameters():,}", *written]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="of SmolVLM's kind. Their own code is run")
    parser.add_argument("--text", required=True)
    args = parser.parse_args()
    columns = [
        [f"{tapered.evaluate(name, args.text, samples=16).perplexity:.2f}", *answers(name)] for name in args.models
    ]
    titles = ["perplexity", "parameters", *(f"{shown}: {asked}" for shown, _, asked in questions())]
    print(f"{hardware(torch.device('cpu'))}\n\n{table(['', *args.models], zip(titles, *columns, strict=True))}")


if __name__ == "__main__":
    main()
