from langchain_openai import ChatOpenAI
from review import QUESTION, TEXT, Place, Review, report

model = ChatOpenAI(model="chat", temperature=0)
review = model.with_structured_output(Review).invoke(TEXT)
call = model.bind_tools([Place], tool_choice="any").invoke(QUESTION).tool_calls[0]
report(review, call["args"]["city"])
