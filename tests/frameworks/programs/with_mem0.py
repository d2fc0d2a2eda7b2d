from mem0 import Memory

from tests.frameworks.programs import DIM, serve
from tests.frameworks.programs.langchain_fakes import Embedder, FactFinder


class Program:
    def __init__(self):
        self.ids = {}

    def start(self, uri):
        store = {"url": uri, "token": "", "embedding_model_dims": DIM}
        self.memory = Memory.from_config(
            {
                "vector_store": {"provider": "milvus", "config": store},
                "embedder": {"provider": "langchain", "config": {"model": Embedder()}},
                "llm": {"provider": "langchain", "config": {"model": FactFinder()}},
            }
        )

    def add(self, subject, text):
        [added] = self.memory.add(text, user_id="ann")["results"]
        self.ids[subject] = added["id"]

    def replace(self, subject, text):
        self.memory.update(self.ids[subject], text)

    def remove(self, subject):
        self.memory.delete(self.ids[subject])

    def look(self):
        found = self.memory.search("drinks", filters={"user_id": "ann"})
        return [memory["memory"] for memory in found["results"]]


serve(Program())
