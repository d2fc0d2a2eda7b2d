import asyncio

from llama_index.core import Document, Settings, StorageContext, VectorStoreIndex
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.llms import MockLLM
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.vector_stores.milvus import MilvusVectorStore

from tests.frameworks.programs import DIM, serve

Settings.embed_model, Settings.llm = MockEmbedding(DIM), MockLLM()


class Program:
    documents = SimpleDocumentStore()  # holds the hashes by which a refresh knows what changed

    def start(self, uri):
        store = MilvusVectorStore(uri, dim=DIM)
        storage = StorageContext.from_defaults(self.documents, vector_store=store)
        self.index = VectorStoreIndex([], storage_context=storage)

    def add(self, subject, text):
        self.index.insert(Document(text=text, id_=subject))

    def replace(self, subject, text):
        self.index.refresh_ref_docs([Document(text=text, id_=subject)])

    def remove(self, subject):
        self.index.delete_ref_doc(subject)

    def look(self):
        found = self.index.as_retriever(similarity_top_k=10).retrieve("drinks")
        return [node.text for node in found]


asyncio.set_event_loop(asyncio.new_event_loop())  # the store also makes an asynchronous client
serve(Program())
