"""The log of requests, and the origins that are let in."""

import re

import pytest
from scripted import ASK, serving_in_process
from servers import serving, wait_until
from tiny_models import write_model

from edgespec.server.web.guards import Access


@pytest.mark.parametrize("is_router", [False, True])
def test_each_request_gets_a_line_without_its_text(home, user_home, capfd, is_router):
    (home / "models").mkdir(parents=True)
    write_model(home / "models/a.gguf")
    good = {"model": "a.gguf", "prompt": "a secret", "max_tokens": 5, "ignore_eos": True}
    with serving(*["a.gguf"] * (not is_router), "--draft", "none", cold=True) as server:
        for number in range(200):
            body = good | [{}, {"stream": True}, {"temperature": "secret"}, {"model": "secret", "n": 0}][number % 4]
            server.http.post("/v1/completions?secret", json=body)
        server.http.get("/health")
    lines = capfd.readouterr().out.splitlines()
    answered = r"[\d: -]+  200  POST /v1/completions  a.gguf  [\d.]+ s  \d+ in.*  5 out at [\d.]+/s"
    assert len(lines) == 200 and "secret" not in "".join(lines)
    assert sum(bool(re.fullmatch(answered, line)) for line in lines) == 100
    assert sum("  400  " in line for line in lines) == (50 if is_router else 100)


def test_a_client_that_hangs_up_is_logged_as_such(tiny, engine):
    with serving_in_process(engine(tiny(context=8192))) as server:
        body = {"prompt": "a", "stream": True, "max_tokens": 8000, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_lines())
        wait_until(lambda: server.log)
    assert server.log[0].line().startswith("499") and server.log[0].tokens


@pytest.mark.parametrize(
    "origin",
    [
        *(
            "http://localhost:3000",
            "https://localhost",
            "http://127.0.0.1:5173",
            "http://[::1]:80",
            "app://obsidian.md",
        ),
        *("tauri://localhost", "http://tauri.localhost", "vscode-webview://1a2b3c"),
    ],
)
def test_local_pages_and_apps_are_let_in(scripted_server, origin):
    asks = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    before = scripted_server.http.options("/apply-template", headers=asks)
    after = scripted_server.http.post("/apply-template", json={"messages": ASK}, headers={"Origin": origin})
    for response in (before, after):
        assert response.is_success and response.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize(
    "origin",
    ["null", "https://example.com", "http://localhost.example.com", "http://localhost:80@example.com", "http://app"],
)
def test_the_webs_origins_are_not(scripted_server, origin):
    response = scripted_server.http.post("/apply-template", json={"messages": ASK}, headers={"Origin": origin})
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_its_own_page_is_let_in_under_any_name_that_it_has():
    access = Access(beyond_loopback=True)
    assert access.knows_origin("http://192.0.2.7:8080", "192.0.2.7:8080")
    assert not access.knows_origin("http://192.0.2.7:9000", "192.0.2.7:8080")
