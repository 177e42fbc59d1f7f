"""Serves a sentence embedding model, and runs requests that arrive together as one batch.

pip install ".[serve]" sentence-transformers
skate run examples/serve/embeddings.py                # asks it a question, and ends
skate serve run embeddings:app -d examples/serve      # serves it until Ctrl-C
curl localhost:8000 -d 'A sentence to embed'
"""

import asyncio

from ray import serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


# A batch can be no larger than the number of requests that a replica takes at once.
@serve.deployment(max_ongoing_requests=64)
class Embedder:
    def __init__(self):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(MODEL)
        self.batch_sizes = []

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def embed(self, texts):
        self.batch_sizes = [*self.batch_sizes[-99:], len(texts)]
        # On a thread, so that the next batch can gather meanwhile.
        vectors = await asyncio.to_thread(self.model.encode, texts, normalize_embeddings=True)
        return vectors.tolist()

    async def __call__(self, request):
        return await self.embed((await request.body()).decode())

    def recent_batch_sizes(self):
        return self.batch_sizes


app = Embedder.bind()

if __name__ == "__main__":
    serve.start(proxy_location="Disabled")
    handle = serve.run(app)
    question = "What should I feed my kitten?"
    answers = ["Interest rates rose again.", "Young cats eat wet food.", "The train is late."]
    responses = [handle.embed.remote(text) for text in (question, *answers)]
    asked, *vectors = [response.result() for response in responses]
    scores = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
    print("Nearest:", answers[scores.index(max(scores))])
    print("Batch sizes:", handle.recent_batch_sizes.remote().result())
    serve.shutdown()
