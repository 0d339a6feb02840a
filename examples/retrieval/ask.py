"""Answers a question from a few passages, with all three models of `headrace serve -s examples/retrieval/models`.

python ask.py http://localhost:8080 "What turns the wheel?"
"""

import sys

import httpx2

PASSAGES = [
    "A headrace is the channel that carries water to a mill wheel.",
    "The miller's cat sleeps on the flour sacks.",
    "Water from the river Lark turns the wheel of the mill.",
    "The tailrace leads the spent water back to the river.",
    "Bread needs flour, water, salt and time.",
]


def main(url: str, question: str) -> None:
    with httpx2.Client(base_url=url, timeout=120) as server:  # No request names a model: each route has only one.
        asked, *vectors = server.post("/embed", json={"inputs": [question, *PASSAGES]}).raise_for_status().json()
        cosines = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
        nearest = [passage for _, passage in sorted(zip(cosines, PASSAGES, strict=True), reverse=True)[:3]]

        ranking = server.post("/v1/rerank", json={"query": question, "documents": nearest, "top_n": 1})
        best = nearest[ranking.raise_for_status().json()["results"][0]["index"]]
        print("Passage:", best)

        messages = [{"role": "user", "content": f"{best}\n\nAnswer in one sentence: {question}"}]
        chat = server.post("/v1/chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": 40})
        print("Answer:", chat.raise_for_status().json()["choices"][0]["message"]["content"])


if __name__ == "__main__":
    main(*sys.argv[1:])
