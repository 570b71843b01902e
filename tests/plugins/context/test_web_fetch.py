"""Every connection here goes to this file's own servers, and every name to its own resolver."""

import contextlib
import gzip
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio

from snaffle import open_harness
from snaffle.kernel import SnaffleError
from snaffle.plugins.context.web_fetch.addresses import is_allowed
from snaffle.plugins.context.web_fetch.urls import match, parse
from snaffle.services.approval import Answer
from snaffle.services.content import text_of
from snaffle.services.tools import ToolError
from snaffle.testing.model import ScriptedModel, call

HTML = {"Content-Type": "text/html"}


class Site(ThreadingHTTPServer):
    """`pages` has a status, headers and a body for each path. A body of None never comes."""

    def __init__(self, address="127.0.0.1", port=0, tls=None):
        self.pages, self.seen, self.ended = {}, [], threading.Event()
        super().__init__((address, port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # The inherited one looks a name up.
        self.port = self.socket.getsockname()[1]

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def url(self, path="/", host="a.test"):
        return f"http://{host}:{self.port}{path}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].partition(":")[0], self.path))
        status, headers, body = self.server.pages.get(self.path, (200, HTML, b"<p>Hello</p>"))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.server.ended.wait() if body is None else self.wfile.write(body)

    def log_message(self, *_):
        pass


class Resolver:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers or ["127.0.0.1"]), []

    async def getaddrinfo(self, host, port, *_):
        self.asked.append(host.decode())
        address = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0))]


@pytest.fixture
def site():
    with Site() as site:
        yield site


@contextlib.asynccontextmanager
async def fetching(answer=lambda request: True, rules=None, resolver=None, **config):
    """Give a function that has the model fetch a URL. Its `asked` lists what the user was asked."""
    trio.socket.set_custom_hostname_resolver(resolver or Resolver())
    model = ScriptedModel()

    async def approve(request):
        fetch.asked.append(request.covers.removeprefix("fetching from ").partition(":")[0])
        return answer(request)

    async def fetch(url):
        model.script += [call("web_fetch", url=url), "Done."]
        await agent.run("Fetch it.")
        return text_of(model.requests[-1].messages[-1].content)

    fetch.asked = []
    overrides = [
        {"id": "web-fetch", "config": {"allow_private": ["127.0.0.1"]} | config},
        {"id": "permissions", "config": rules or {}},
    ]
    async with open_harness(
        plugins=[model], model=model.name, overrides=overrides, approve=approve
    ) as harness:
        agent = await harness.agent()
        yield fetch


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192 224.0.0.1
    255.255.255.255 168.63.129.16 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
    64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1""".split(),  # noqa: SIM905
)
def test_an_address_that_is_not_public_is_refused(address):
    assert not is_allowed("a.test", address)
    assert not is_allowed("a.test", address, ["b.test", "172.20.0.0/16"])
    assert is_allowed("a.test", address, ["*.TEST"])


def test_public_and_listed_addresses_are_allowed():
    assert all(is_allowed("a.test", each) for each in ("8.8.8.8", "2606:4700::1", "64:ff9b::808:808"))
    assert is_allowed("a.test", "::ffff:10.0.0.1", ["10.0.0.0/8"])


@pytest.mark.parametrize(
    ("url", "pattern", "expected"),
    [
        ("https://A.test./x?y", "a.test", "all"),
        ("a.test/x", "domain:a.test", "all"),
        ("http://b.a.test:81", "*", "all"),
        ("https://b.a.test", "*.a.test", "all"),
        ("https://b.test/.a.test", "https://*.a.test", "none"),
        ("https://a.test.b.test", "a.test", "none"),
        ("https://a.test:8443", "a.test", "some"),
        ("https://a.test:8443", "a.test:9000", "none"),
        ("http://a.test", "https://a.test/*", "some"),
        ("https://a.test/docs/x?q=1", "a.test/docs", "all"),
        ("https://a.test/docs/../admin", "a.test/docs/*", "none"),
        ("https://a.test/docs/%2e%2e/admin", "a.test/docs/*", "some"),
        ("https://a.test//%41dmin", "a.test/admin/*", "some"),
        ("https://xn--bcher-kva.test", "bücher.test", "all"),
        ("http://0x7f.1/", "127.0.0.1", "all"),
        ("http://[::1]:81/", "[::1]:*", "all"),
    ],
)
def test_rules_match_the_parts_of_a_url(url, pattern, expected):
    assert match(url, [pattern]) == expected


@pytest.mark.parametrize(
    "url",
    ["", "file:///x", "data:,x", "http://", "http://u:p@a.test", "http://a.test:99999", "a b", "x" * 9000],
)
def test_what_is_no_web_address_is_refused(url):
    with pytest.raises(ToolError, match="URL"):
        parse(url)


async def test_pages_come_as_markdown_and_other_text_as_it_is(site):
    page = '<meta charset="gbk"><script>x()</script><h1>北京</h1><ul><li><a href="b">my_link</a></ul>'
    site.pages = {
        "/d/a": (200, HTML | {"Content-Encoding": "gzip"}, gzip.compress(page.encode("gbk"))),
        "/json": (200, {"Content-Type": "application/json"}, '{"a": "<é>"}'.encode()),
        "/deep": (200, HTML, b"<div>" * 100_000 + b"bottom"),
        "/table": (200, HTML, b"<table><tr><td>a<td>b<tr><td>1<td>2</table>"),
        "/old": (200, {"Content-Type": "text/plain; charset=nonsense"}, "Grüße aus Köln".encode("cp1252")),
        "/zip": (200, {"Content-Type": "application/zip"}, b"PK\0"),
        "/gone": (404, HTML, b"<p>Moved away</p>"),
    }
    async with fetching() as fetch:
        assert await fetch(site.url("/d/a")) == f"# 北京\n\n- [my_link]({site.url('/d/b')})"
        assert await fetch(site.url("/json")) == '{"a": "<é>"}'
        assert await fetch(site.url("/deep")) == "bottom"
        assert await fetch(site.url("/table")) == "| a | b |\n| --- | --- |\n| 1 | 2 |"
        assert await fetch(site.url("/old")) == "Grüße aus Köln"
        assert "is application/zip" in await fetch(site.url("/zip"))
        assert "404 Not Found.\nMoved away" in await fetch(site.url("/gone"))
        assert "not an http or https URL" in await fetch("file:///x")


async def test_each_new_host_is_asked_about_before_it_is_looked_up(site):
    site.pages = {
        "/same": (302, {"Location": "/b"}, b""),
        "/b": (301, {"Location": site.url("/end", "b.test")}, b""),
        "/c": (307, {"Location": site.url("/end", "c.test")}, b""),
    }
    resolver = Resolver()
    answer = lambda request: Answer("reject" if "c.test" in request.reason else "session")  # noqa: E731
    async with fetching(answer, resolver=resolver) as fetch:
        assert await fetch(site.url("/same")) == f"[Redirected to {site.url('/end', 'b.test')}]\n\nHello"
        assert await fetch(site.url("/", "b.test")) == "Hello"
        assert "was not followed" in await fetch(site.url("/c"))
        assert fetch.asked == ["a.test", "b.test", "c.test"]
    assert "c.test" not in resolver.asked


async def test_rules_hold_for_redirects_too(site):
    site.pages = {"/in": (302, {"Location": "/admin/x"}, b"")}
    async with fetching(
        rules={"allow": ["web_fetch(a.test:*)"], "deny": ["web_fetch(a.test/admin)"]}
    ) as fetch:
        assert await fetch(site.url()) == "Hello"
        assert "denies it" in await fetch(site.url("/in"))
        assert not fetch.asked
    assert [path for _, path in site.seen] == ["/", "/in"]


async def test_a_private_address_is_refused_by_default(site):
    async with fetching(allow_private=[]) as fetch:
        for host in ("a.test", "127.0.0.1", "2130706433"):
            assert "127.0.0.1, which is not a public address" in await fetch(site.url("/", host))
    assert not site.seen


async def test_a_changed_answer_is_checked_and_never_used_unchecked(site):
    site.pages = {"/again": (302, {"Location": "/"}, b"")}
    with Site("127.0.0.2", site.port) as other:
        async with fetching(resolver=Resolver("127.0.0.1", "127.0.0.2")) as fetch:
            assert "127.0.0.2, which is not a public address" in await fetch(site.url("/again"))
    assert (site.seen, other.seen) == ([("a.test", "/again")], [])


async def test_size_and_redirects_are_limited(site):
    site.pages = {
        "/declared": (200, {"Content-Length": "100001"}, None),
        "/long": (200, HTML, b"x" * 100_001),
        "/packed": (200, HTML | {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 20_000_000)),
        "/loop": (302, {"Location": "/loop"}, b""),
    }
    async with fetching(max_bytes=100_000, max_redirects=2) as fetch:
        for path in ("/declared", "/long", "/packed"):
            assert "over the limit of 100,000 bytes" in await fetch(site.url(path))
        assert "redirects more than 2 times" in await fetch(site.url("/loop"))
        assert len(fetch.asked) == 4
    assert site.seen.count(("a.test", "/loop")) == 3


async def test_a_page_that_never_ends_is_given_up(site):
    site.pages = {"/": (200, HTML, None)}
    async with fetching(timeout=0.2) as fetch:
        assert "longer than the limit of 0.2 s" in await fetch(site.url())


async def test_the_certificate_is_checked_against_the_name(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", "/CN=a.test", "-addext", "subjectAltName=DNS:a.test"]
    try:
        await trio.run_process([*make.split(), *names], cwd=tmp_path, stderr=subprocess.DEVNULL)
    except FileNotFoundError:
        pytest.skip("openssl is not installed")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Site(tls=tls) as site:
        async with fetching() as fetch:
            assert await fetch(f"a.test:{site.port}") == "Hello"
            assert "certificate" in await fetch(f"b.test:{site.port}")


async def test_a_url_in_allow_private_is_explained():
    with pytest.raises(SnaffleError, match="no scheme or port"):
        async with fetching(allow_private=["http://localhost:3000"]):
            pass
