from pydantic_ai import Agent
from review import QUESTION, TEXT, Review, report


def get_weather(city: str) -> str:
    return city


def run(prompt, output_type):
    agent = Agent("openai:chat", output_type=output_type, model_settings={"temperature": 0})
    return agent.run_sync(prompt).output


report(run(TEXT, Review), run(QUESTION, get_weather))
