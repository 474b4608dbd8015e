"""LlamaIndex. It reads the context length from /api/show, and asks for all of it."""

import asyncio

from jobs import AGENT, CHAT, EMBEDDER, FACTS, QUESTION, URL, WEATHER, Capital, check, get_weather
from llama_index.core import Document, PromptTemplate, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.llms.ollama import Ollama

llm = Ollama(CHAT, URL, temperature=0, request_timeout=600)
check("complete", "Paris" in (text := llm.complete(QUESTION).text), text)
check("stream", "".join(pieces := [piece.delta for piece in llm.stream_complete(QUESTION)]) == text, pieces)
check("structured", (capital := llm.structured_predict(Capital, PromptTemplate(QUESTION))).city == "Paris", capital)

documents = [Document(text=fact) for fact in FACTS]
index = VectorStoreIndex.from_documents(documents, embed_model=OllamaEmbedding(EMBEDDER, URL))
answer = index.as_query_engine(llm, similarity_top_k=1).query("On which day is the office closed?")
check("answer from documents", "Friday" in answer.response, answer.response)


async def run_agent() -> str:
    model = Ollama(AGENT, URL, temperature=0, context_window=4096, request_timeout=600, thinking=False)
    return str(await FunctionAgent(tools=[get_weather], llm=model).run(WEATHER))


check("agent", "17" in (text := asyncio.run(run_agent())), text)
