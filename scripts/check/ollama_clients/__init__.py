"""Real clients of Ollama's API, at their usual work against `edgespec serve`. They are told nothing but its address.

python -m scripts.check.ollama_clients FOLDER     `ollama` and `node` must be on the path

FOLDER has the clients:

    python -m venv FOLDER/venv && npm install --prefix FOLDER ollama
    FOLDER/venv/bin/pip install ollama langchain-ollama llama-index-llms-ollama llama-index-embeddings-ollama

Each program here gets the address and the models' names in its environment, and prints a line for each job that it did.
"""
