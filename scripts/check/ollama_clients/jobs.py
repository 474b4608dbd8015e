"""What the programs in Python share. They run in the clients' environment, without edgespec."""

import os

from pydantic import BaseModel

URL, CHAT, AGENT, VISION, EMBEDDER, PICTURE = (
    os.environ[name] for name in ("OLLAMA_HOST", "CHAT", "AGENT", "VISION", "EMBEDDER", "PICTURE")
)
QUESTION = "What is the capital of France?"
WEATHER = "What is the weather in Oslo? Use the tool."
FACTS = ["Llamas live in the Andes.", "The office is closed on Fridays.", "Copper conducts electricity."]


class Capital(BaseModel):
    country: str
    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city
    """
    return f"It is 17 degrees and raining in {city}."


def check(job: str, is_right: object, got: object) -> None:
    if not is_right:
        raise SystemExit(f"FAILED {job}: {got!r}")
    print(f"ok {job}: {got!r:.100}", flush=True)
