"""The task that every client is given."""

import json
from typing import Literal

from pydantic import BaseModel, Field

TEXT = "Classify this review and list its topics: The kettle boils fast, and I love the lid."
QUESTION = "What is the weather in Paris? Use get_weather."


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: list[str] = Field(max_length=3)  # So small a model may never end a list by itself.


class Place(BaseModel):
    """Get the weather in a city."""

    city: str


def report(review, city):
    assert isinstance(review, Review)
    print(json.dumps({"review": review.model_dump(), "city": city}))
