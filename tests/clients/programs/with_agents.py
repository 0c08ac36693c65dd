from agents import Agent, ModelSettings, Runner, function_tool
from review import QUESTION, TEXT, Review, report

cities = []


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return "It is sunny."


greedy = ModelSettings(temperature=0)
sorter = Agent("sorter", model="chat", output_type=Review, model_settings=greedy)
calling = ModelSettings(temperature=0, tool_choice="required", max_tokens=80)
forecaster = Agent("forecaster", model="chat", tools=[get_weather], model_settings=calling)

assert Runner.run_sync(forecaster, QUESTION).final_output
report(Runner.run_sync(sorter, TEXT).final_output, cities[0])
