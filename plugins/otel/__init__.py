"""OpenTelemetry spans for turns, model requests and tool calls. No profile loads it."""

import os

import attrs

from snaffle.kernel import ConfigError, Context
from snaffle.support.extras import require
from snaffle.support.threads import in_thread


def _url(_: object, __: object, endpoint: str | None) -> None:
    if endpoint is not None and not endpoint.startswith(("http://", "https://")):
        raise ValueError("the endpoint must start with http:// or https://, as in http://localhost:4318")


@attrs.frozen
class Config:
    """Where spans go, and what they hold."""

    endpoint: str | None = attrs.field(default=None, validator=_url)
    """An OTLP/HTTP collector. Without one, spans go to the host program's tracer provider."""
    headers: dict[str, str] = attrs.Factory(dict)
    content: bool = False
    """Whether spans hold messages, arguments and results."""


def apply(ctx: Context, config: Config) -> None:
    """Start making spans."""
    require("otel", "opentelemetry")
    from opentelemetry import trace

    from snaffle.plugins.otel.spans import Spans

    provider = trace.get_tracer_provider()
    hosted = not isinstance(provider, trace.ProxyTracerProvider)
    in_environment = any(
        map(os.environ.get, ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"])
    )
    if config.endpoint or (in_environment and not hosted):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        url = config.endpoint and f"{config.endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "snaffle")})
        provider = own = TracerProvider(resource=resource, shutdown_on_exit=False)
        # The export's timeout is within a cleanup's, so a collector that is down cannot hold up an exit.
        own.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, headers=config.headers, timeout=3)))
        ctx.defer(lambda: in_thread(own.shutdown, abandon_on_cancel=True))
    elif not hosted:
        raise ConfigError(
            f"{ctx.name}: spans have nowhere to go. Set its endpoint or OTEL_EXPORTER_OTLP_ENDPOINT, or set"
            " a tracer provider before opening the harness."
        )
    Spans(ctx, provider.get_tracer("snaffle"), config.content)
