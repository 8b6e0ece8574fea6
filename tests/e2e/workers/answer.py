"""One fixed request, to tell whether a server still answers as it did, or as another does."""

from tests.e2e.choices import Choice
from tests.e2e.client import GREEDY
from tests.e2e.server import Server


def answer(server: Server) -> Choice:
    return server.client.generate("abc", max_tokens=20, **GREEDY)
