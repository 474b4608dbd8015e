from edgespec.chat.messages import Message
from edgespec.settings import Sampling, Speculation

PLAIN = Speculation(methods=())
AUTO = Speculation()
EIGHT = Speculation(draft_length=8)


def ask(engine, prompt, speculation=AUTO, temperature=0.0, **sampling):
    """The finished reply to a user's message, a list of messages, or a list of tokens."""
    if isinstance(prompt, str):
        prompt = [Message("user", prompt)]
    tokens = engine.encode(prompt) if isinstance(prompt[0], Message) else prompt
    reply, chunks = engine.stream(tokens, Sampling(temperature=temperature, **sampling), speculation)
    assert "".join(chunk.text for chunk in chunks) == reply.text
    return reply


def check_refusal(done, status, *words):
    """One clear message, and no traceback."""
    assert done.returncode == status, done.stderr
    assert done.stdout == ""
    assert done.stderr.count("Error:") == 1 and "Traceback" not in done.stderr, done.stderr
    for word in words:
        assert word in done.stderr
