"""The connection to a provider: where the key goes, what each failure says, proxies and certificates."""

import base64
import contextlib
import datetime
import email.utils
import functools
import ipaddress
import itertools
import socket
import ssl
import time
from urllib.parse import quote, urlsplit

import httpx2
import pytest
import trio
import trio.testing

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.models.wire import http
from snaffle.plugins.models.wire.connections import Connections
from snaffle.services.content import Text
from snaffle.services.llm import ContextOverflow, ModelError, ModelTransport, NoModel
from tests.model_server import Hold, ModelServer, Raw, Reply, chunk, failure, sse
from tests.plugins.models.rig import at, open_llm, request, user

KEY = "sk-test-0123456789abcdef"
PAGE = b"<!doctype html><title>Welcome</title>"


async def error_of(config, model="compatible/x"):
    async with open_llm(config) as llm:
        with pytest.raises(ModelError) as caught:
            await llm.stream(request(model))
    assert "\n" not in str(caught.value)
    return caught.value


async def test_a_request_carries_the_conversation_the_key_and_nothing_else(server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", f" {KEY}\n")
    server.script += [Raw(sse(chunk("stop")), headers={"set-cookie": "id=1"}), "Hi"]
    async with open_llm(at(server, "deepseek")) as llm:
        asked = request(llm.resolve())
        for _ in range(2):
            await llm.stream(asked)
        assert server.requests[1].raw == llm.provider("deepseek").adapter.body(asked)
    received = server.requests[1]
    plumbing = {"host", "content-type", "content-length", "accept-encoding"}
    assert set(received.headers) == {*plumbing, "user-agent", "authorization"}
    assert (received.headers["authorization"], received.headers["user-agent"]) == (f"Bearer {KEY}", "snaffle")
    assert set(received.body) == {"model", "messages", "tools", "stream", "stream_options"}
    assert received.body["model"] == "deepseek-flash"


async def test_one_providers_key_never_goes_to_another(server, monkeypatch):
    for name in ("OPENAI", "DEEPSEEK", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    server.script += ["Hi", "Hi"]
    async with open_llm(at(server) | at(server, "gateway")) as llm:
        await llm.stream(request("compatible/x"))
        await llm.stream(request("gateway/x"))
    assert not any("authorization" in received.headers for received in server.requests)


async def test_a_key_that_was_set_with_a_base_url_variable_goes_there(server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    monkeypatch.setenv("DEEPSEEK_BASE_URL", server.url)
    server.script += ["Hi"]
    async with open_llm() as llm:
        await llm.stream(request("deepseek/x"))
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_redirect_is_reported_and_not_followed(server):
    with ModelServer(["Hi"]) as elsewhere:
        server.script += [Raw(b"", 307, {"location": f"{elsewhere.url}/chat/completions"})]
        assert f"redirects to {elsewhere.url}" in str(await error_of(at(server)))
        assert not elsewhere.requests


async def test_config_adds_a_provider_with_headers_and_body_fields(server, monkeypatch):
    monkeypatch.setenv("GATEWAY_LOGIN", KEY)
    server.script += ["Hi"]
    body = {"temperature": 0, "stream_options": None}
    settings = {"api_key_env": "GATEWAY_LOGIN", "headers": {"X-Team": "a"}, "body": body}
    settings["context_windows"] = {"org/small-1": 3, "org/small-*": 5}
    async with open_llm(at(server, "gw", default_model="org/m", context_window=9, **settings)) as llm:
        await llm.stream(request(llm.resolve()))
        assert llm.provider("gw").context_window("org/m") == 9
        assert [llm.provider("gw").context_window(f"org/small-{n}") for n in (1, 2)] == [3, 5]
    (received,) = server.requests
    assert (received.headers["x-team"], received.headers["authorization"]) == ("a", f"Bearer {KEY}")
    assert (received.body["model"], received.body["temperature"]) == ("org/m", 0)
    assert "stream_options" not in received.body


@pytest.mark.parametrize(
    "api, suffix, path",
    [
        ("chat", "/", "/v1/chat/completions"),
        ("chat", "/chat/completions", "/v1/chat/completions"),
        ("chat", "?api-version=1", "/v1/chat/completions?api-version=1"),
        ("messages", "", "/v1/messages"),
        ("messages", "/messages/", "/v1/messages"),
        ("responses", " ", "/v1/responses"),
    ],
)
async def test_a_base_url_works_as_people_paste_it(server, api, suffix, path):
    await error_of({"compatible": {"base_url": server.url + suffix, "api": api}})
    assert server.requests[0].path == path


@pytest.mark.parametrize(
    "config, says",
    [
        ({"compatible": {"base_url": "localhost:8080"}}, "must start with http"),
        ({"compatible": {"base_url": "http://localhost:port"}}, "must start with http"),
        ({"compatible": {"base_url": "http://a..b/v1"}}, "name a host"),
        ({"compatible": {"base_url": "http://localhost/v1\u200b"}}, "ASCII"),
        ({"deepsek": {"default_model": "x"}}, 'Did you mean "deepseek"'),
        ({"a/b": {"base_url": "http://localhost"}}, "only letters"),
        ({"openai": {"api_key_env": KEY}}, "not a key"),
        ({"openai": {"headers": {"x-key": f"{KEY}\r\nx: y"}}}, "one line"),
        ({"openai": {"idle_timeout": 0}}, "idle_timeout"),
    ],
)
async def test_bad_config_is_refused_without_quoting_a_secret(config, says):
    with pytest.raises(SnaffleError, match=says) as caught:
        async with open_llm(config):
            pass
    assert KEY not in str(caught.value)


async def test_a_provider_says_what_it_lacks(monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", "localhost")
    steps = {
        "openai/x": "set OPENAI_API_KEY, or run: snaffle auth set openai",
        "compatible/x": "pass --base-url URL",
        "ollama/x": "OLLAMA_BASE_URL, which must start with http",
    }
    async with open_llm() as llm:
        for model, step in steps.items():
            with pytest.raises(NoModel, match=step):
                llm.resolve(model)


@pytest.mark.parametrize(
    "reply, says, retryable",
    [
        (
            failure(401, "Authentication Fails"),
            "key is missing or wrong. To mend it, set COMPATIBLE_API_KEY",
            0,
        ),
        (Raw(b'[{"error": {"message": "API key not valid."}}]', 400), "key is missing or wrong", 0),
        (failure(402, "Insufficient Balance"), "no balance", 0),
        (failure(429, "You exceeded your current quota", code="insufficient_quota"), "no balance", 0),
        (failure(400, "Your credit balance is too low"), "no balance", 0),
        (failure(400, "Model Not Exist"), "does not know this model", 0),
        (failure(404, 'model "x" not found, try pulling it first'), "does not know this model", 0),
        (failure(404, "model: x", type="not_found_error"), "does not know this model", 0),
        (Raw(b"404 page not found", 404), "/v1/chat/completions is not a model's API", 0),
        (Raw(PAGE, content_type="text/html"), "is not a model's API (the answer is a web page)", 0),
        (Raw(PAGE, 403), "is not a model's API (HTTP 403", 0),
        (Raw(b'{"status": "ok"}'), "is not a model's API", 0),
        (Raw(b"Ollama is running"), "is not a model's API", 0),
        (failure(422, "bad\nfield\x1b[31m"), "HTTP 422: bad field [31m", 0),
        (failure(500, headers={"x-should-retry": "false"}), "HTTP 500", 0),
        (failure(400, headers={"x-should-retry": "true"}), "HTTP 400", 1),
        (Raw(PAGE, 502), "HTTP 502: Bad Gateway", 1),
        (Raw(itertools.repeat(b"x" * 9999), 500), "HTTP 500: xxx", 1),
        (failure(429, "Too many tokens a minute for this context window"), "HTTP 429", 1),
        *((failure(status), f"HTTP {status}: scripted failure", 1) for status in (408, 409, 503, 529)),
        (Raw(sse({"error": {"message": "Busy", "type": "overloaded_error"}})), "Busy", 1),
        (Raw(b""), "ended before it was complete", 1),
        (Reply("Half", cut=True), "connection to http://127.0.0.1", 1),
    ],
)
async def test_each_failure_gets_one_clear_line(server, reply, says, retryable):
    server.script += [reply]
    error = await error_of(at(server))
    assert str(error).startswith("compatible: ")
    assert says in str(error)
    assert len(str(error)) < 1000
    assert error.retryable == retryable


@pytest.mark.parametrize(
    "reply",
    [
        failure(400, "This model's maximum context length is 8192 tokens."),
        failure(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        failure(400, "request (9000 tokens) exceeds the available context size (4096 tokens)"),
        failure(413, "Too large"),
        Raw(sse({"error": {"message": "Too much", "code": "context_length_exceeded"}})),
    ],
)
async def test_an_overflow_is_known_for_what_it_is(server, reply):
    server.script += [reply]
    assert isinstance(await error_of(at(server)), ContextOverflow)


async def test_a_refused_connection_is_reported_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        error = await error_of({"compatible": {"base_url": url}})
    assert f"cannot connect to {url}/chat/completions (connection refused)" in str(error)
    assert not error.retryable


async def test_an_error_quotes_no_secret(server, monkeypatch):
    monkeypatch.setenv("COMPATIBLE_API_KEY", KEY)
    echo = f"{KEY} Header-Secret-1 Url-Secret-1 Query-Secret-1"
    server.script += [failure(404, echo), Raw(sse({"error": "x" * 790 + echo}))]
    url = server.url.replace("//", "//me:Url-Secret-1@") + "?key=Query-Secret-1"
    for _ in range(2):
        error = await error_of({"compatible": {"base_url": url, "headers": {"api-key": "Header-Secret-1"}}})
        assert "sk-" not in repr(error)
        assert "Secret-1" not in repr(error)


async def test_a_key_that_cannot_be_a_header_is_not_quoted(server, monkeypatch):
    monkeypatch.setenv("COMPATIBLE_API_KEY", f"“{KEY}”")
    error = await error_of(at(server))
    assert "characters that no key has" in str(error)
    assert KEY not in str(error)


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": email.utils.formatdate(time.time() + 10**6, usegmt=True)}, pytest.approx(1e6, 0.1)),
        ({"retry-after": "nan"}, None),
        ({}, None),
    ],
)
async def test_retry_after_is_read_in_each_form(server, headers, seconds):
    server.script += [failure(429, headers=headers)]
    assert (await error_of(at(server))).retry_after == seconds


async def test_a_silent_server_times_out(server):
    server.script += [Reply("Half", hold=Hold())]
    error = await error_of(at(server, idle_timeout=0.2))
    assert "was silent for 0.2 s" in str(error)
    assert error.retryable


async def test_a_refusal_whose_body_stalls_is_still_a_refusal(server):
    server.script += [Raw([b'{"error": ', Hold()], 403)]
    assert "403" in str(await error_of(at(server, idle_timeout=2)))


async def test_large_and_small_requests_arrive_whole_on_one_connection(server):
    texts = ["x" * size for size in (1, 65_000, 3_000_000, 1)]
    server.script += ["Hi"] * len(texts)
    async with open_llm(at(server)) as llm:
        for text in texts:
            await llm.stream(request("compatible/x", user(text)))
    assert [received.messages[-1]["content"] for received in server.requests] == texts
    assert len({received.port for received in server.requests}) == 1


async def test_a_server_that_never_reads_the_request_times_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        async with open_llm({"compatible": {"base_url": url, "idle_timeout": 0.2}}) as llm:
            with pytest.raises(ModelError, match=r"was silent for 0\.2 s"):
                await llm.stream(request("compatible/x", user("x" * 30_000_000)))


async def test_a_handshake_that_never_ends_times_out():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        error = await error_of({"compatible": {"base_url": url, "connect_timeout": 0.2}})
    assert "within 0.2 s" in str(error)


@pytest.mark.parametrize("comments, says", [(5, None), (10**6, "limit of 4 hours")])
async def test_comments_count_as_activity_but_not_for_ever(server, mock_clock, monkeypatch, comments, says):
    holds = [Hold() for _ in range(min(comments, 60))]
    pieces = [piece for hold in holds for piece in (b": keep-alive\n\n", hold)]
    server.script += [Raw([*pieces, sse(chunk("stop", content="Hi"))])]
    feed, waiting = http.Splitter.feed, iter(holds)

    def feed_then_wait(splitter, piece):
        feed(splitter, piece)
        if piece.startswith(b":"):
            trio.lowlevel.spawn_system_task(wait, next(waiting))

    async def wait(hold):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(290)
        hold.release()

    monkeypatch.setattr(http.Splitter, "feed", feed_then_wait)
    if says:
        assert says in str(await error_of(at(server)))
    else:
        async with open_llm(at(server)) as llm:
            assert (await llm.stream(request())).content == (Text("Hi"),)


@pytest.mark.parametrize(
    "reply",
    [
        Raw([sse(chunk("stop", content="Hi"), "[DONE]"), Hold()]),
        Raw(sse(chunk("stop", content="Hi")), cut=True),
    ],
    ids=["left open", "dropped"],
)
async def test_a_finished_reply_stands_whatever_the_connection_does(server, reply):
    server.script += [reply]
    async with open_llm(at(server)) as llm:
        assert (await llm.stream(request())).content == (Text("Hi"),)


async def test_a_connection_is_reused_and_a_cancelled_stream_does_not_spoil_the_next(server):
    server.script += ["1", "2", Reply("Half", hold=Hold()), "4"]
    async with open_llm(at(server)) as llm:
        await llm.stream(request())
        await llm.stream(request())
        with trio.CancelScope() as scope:
            await llm.stream(request(), lambda chunk: scope.cancel())
        assert (await llm.stream(request())).content == (Text("4"),)
    first, second, third, fourth = (received.port for received in server.requests)
    assert first == second == third != fourth


async def test_a_kept_connection_that_the_server_closes_is_replaced_once(server):
    def hang_up(received):
        raise ConnectionResetError

    server.script += ["1", hang_up, "2", hang_up, hang_up]
    async with open_llm(at(server)) as llm:
        await llm.stream(request())
        assert (await llm.stream(request())).content == (Text("2"),)
        with pytest.raises(ModelError, match="broke"):
            await llm.stream(request())


async def test_an_error_of_the_listener_is_not_taken_for_the_servers(server):
    def listener(chunk):
        raise BrokenPipeError

    server.script += ["Hi"]
    async with open_llm(at(server)) as llm:
        with pytest.raises(BrokenPipeError):
            await llm.stream(request(), listener)


async def test_streams_run_side_by_side(server):
    holds = [Hold() for _ in range(20)]
    server.script += [Reply("Hi", hold=hold) for hold in holds]
    async with open_llm(at(server)) as llm, trio.open_nursery() as nursery:
        for _ in holds:
            nursery.start_soon(llm.stream, request())
        for hold in holds:
            await hold.wait_async()
        for hold in holds:
            hold.release()
    assert len({received.port for received in server.requests}) == 20


async def test_the_proxy_variables_are_honoured_except_for_loopback(server, monkeypatch):
    server.script += ["Direct"]
    with ModelServer(["Proxied"]) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        async with open_llm(at(server) | {"far": {"base_url": "http://model.invalid/v1"}}) as llm:
            assert (await llm.stream(request("far/x"))).content == (Text("Proxied"),)
            assert (await llm.stream(request())).content == (Text("Direct"),)
    assert proxy.requests[0].path == "http://model.invalid/v1/chat/completions"


@pytest.mark.parametrize(
    "host, proxied",
    [
        ("a.invalid", False),
        ("b.invalid", True),
        ("192.0.2.7", False),
        ("198.51.100.7", True),
        ("[::1]", False),
    ],
)
def test_no_proxy_takes_domains_and_networks(monkeypatch, host, proxied):
    monkeypatch.setenv("all_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", ".a.invalid, 192.0.2.0/24")
    assert Connections(httpx2.URL(f"http://{host}:8000")).proxied == proxied


@pytest.mark.parametrize("proxy", ["ftp://proxy.invalid", "http://me:Secret-1@proxy.invalid:port"])
def test_a_bad_proxy_is_named_and_not_quoted(monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    with pytest.raises(
        ModelError, match=r"^the proxy in HTTP_PROXY or ALL_PROXY is not an http or socks5 URL"
    ):
        Connections(httpx2.URL("http://model.invalid"))


@pytest.fixture
def certificate(tmp_path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("model.invalid")]
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    public = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "server.pem").write_bytes(public + private)
    return tmp_path / "server.pem"


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


async def test_https_goes_through_a_tunnel_that_never_sees_the_key(certificate, tls, monkeypatch, nursery):
    seen = bytearray()

    async def pump(source, sink):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                seen.extend(data)
                await sink.send_all(data)

    async def tunnel(client):
        while not seen.endswith(b"\r\n\r\n"):
            seen.extend(await client.receive_some())
        async with await trio.open_tcp_stream("127.0.0.1", urlsplit(server.url).port) as upstream:
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            nursery.start_soon(pump, upstream, client)
            await pump(client, upstream)

    (listener,) = await nursery.start(functools.partial(trio.serve_tcp, tunnel, 0, host="127.0.0.1"))
    monkeypatch.setenv("https_proxy", f"me:p%40ss@127.0.0.1:{listener.socket.getsockname()[1]}")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("COMPATIBLE_API_KEY", KEY)
    with ModelServer(["Hi"], tls=tls) as server:
        async with open_llm({"compatible": {"base_url": "https://model.invalid/v1"}}) as llm:
            assert (await llm.stream(request())).content == (Text("Hi"),)
    assert seen.startswith(b"CONNECT model.invalid:443 ")
    assert base64.b64encode(b"me:p@ss") in seen
    assert KEY.encode() not in seen


async def test_a_certificate_is_checked_against_the_ca_variable(certificate, tls, monkeypatch):
    with ModelServer(["Hi"], tls=tls) as server:
        assert "is not trusted" in str(await error_of(at(server)))
        monkeypatch.setenv("SSL_CERT_FILE", f"{certificate}.missing")
        assert "cannot load the certificates" in str(await error_of(at(server)))
        assert not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        async with open_llm(at(server)) as llm:
            assert (await llm.stream(request())).content == (Text("Hi"),)


async def test_a_plugin_can_provide_the_transport(server):
    seen = []

    def answer(request):
        seen.append(request)
        return httpx2.Response(200, content=sse(chunk("stop", content="Mocked")))

    def transport(ctx: Context):
        ctx.provide(ModelTransport, httpx2.MockTransport(answer))

    async with open_llm(at(server), plugins=[transport]) as llm:
        assert (await llm.stream(request())).content == (Text("Mocked"),)
    assert [str(each.url) for each in seen] == [f"{server.url}/chat/completions"]
    assert not server.requests


async def test_a_name_is_looked_up_while_all_of_trios_threads_are_taken(server):
    limiter = trio.to_thread.current_default_thread_limiter()
    server.script += ["Hi"]
    async with open_llm({"compatible": {"base_url": server.url.replace("127.0.0.1", "localhost")}}) as llm:
        for borrower in range(limiter.total_tokens):
            limiter.acquire_on_behalf_of_nowait(borrower)
        try:
            assert (await llm.stream(request())).content == (Text("Hi"),)
        finally:
            for borrower in range(limiter.total_tokens):
                limiter.release_on_behalf_of(borrower)
    assert await trio.socket.getaddrinfo("localhost", 80)


async def test_a_quoted_key_is_masked_before_the_error_is_cut(server, monkeypatch):
    monkeypatch.setenv("COMPATIBLE_API_KEY", key := "dummy+key/made+up/0123456789==")
    server.script += [failure(400, "x" * size + quote(key, "")) for size in (1, 775)]
    for _ in range(2):
        assert "dummy" not in str(await error_of(at(server)))
