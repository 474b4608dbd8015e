"""LangChain."""

from jobs import AGENT, CHAT, EMBEDDER, FACTS, QUESTION, WEATHER, Capital, check, get_weather
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

chat = ChatOllama(model=CHAT, temperature=0, num_predict=100, validate_model_on_init=True)
reply = chat.invoke(QUESTION)
check("chat", "Paris" in reply.content and reply.usage_metadata["output_tokens"], reply.content)
check("stream", "".join(pieces := [piece.content for piece in chat.stream(QUESTION)]) == reply.content, pieces)
check("batch", (texts := [one.content for one in chat.batch([QUESTION] * 4)]) == [reply.content] * 4, texts)
check("structured", (capital := chat.with_structured_output(Capital).invoke(QUESTION)).city == "Paris", capital)
check("completion", "Paris" in (text := OllamaLLM(model=CHAT, temperature=0, num_predict=100).invoke(QUESTION)), text)

agent = ChatOllama(model=AGENT, temperature=0, num_predict=100, reasoning=False).bind_tools(
    [weather := tool(get_weather)]
)
messages = [HumanMessage(WEATHER), said := agent.invoke(WEATHER)]
check("call", [call["args"] for call in said.tool_calls] == [{"city": "Oslo"}], said.tool_calls or said)
check("result", "17" in (text := agent.invoke([*messages, weather.invoke(said.tool_calls[0])]).content), text)
thought = ChatOllama(model=AGENT, num_predict=16, reasoning=True).invoke(QUESTION).additional_kwargs
check("reasoning", thought.get("reasoning_content"), thought)

store = InMemoryVectorStore.from_texts(FACTS, OllamaEmbeddings(model=EMBEDDER))
check("retrieval", (text := store.similarity_search("When is the office shut?", 1)[0].page_content) == FACTS[1], text)
