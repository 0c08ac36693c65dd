from openai import OpenAI, pydantic_function_tool
from review import QUESTION, TEXT, Place, Review, report

client, options = OpenAI(), {"model": "chat", "temperature": 0}

typed = client.chat.completions.parse(
    messages=[{"role": "user", "content": TEXT}], response_format=Review, **options
)
review = typed.choices[0].message.parsed
assert client.responses.parse(input=TEXT, text_format=Review, **options).output_parsed == review

with client.chat.completions.stream(
    messages=[{"role": "user", "content": QUESTION}],
    tools=[pydantic_function_tool(Place, name="get_weather")],
    tool_choice="required",
    **options,
) as stream:
    call = stream.get_final_completion().choices[0].message.tool_calls[0]
report(review, call.function.parsed_arguments.city)
