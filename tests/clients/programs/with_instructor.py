import instructor
from review import QUESTION, TEXT, Place, Review, report

client = instructor.from_provider("openai/chat")


def ask(prompt, kind):
    messages = [{"role": "user", "content": prompt}]
    return client.create(messages=messages, response_model=kind, temperature=0)


report(ask(TEXT, Review), ask(QUESTION, Place).city)
