"""Prometheus metrics. The engine's are read from its latest status, so they cost a token nothing."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from npu_forward.tools.server.engine.supervisor import Supervisor

_PREFIX = "npu_forward_"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _EngineCollector(Collector):
    def __init__(self, engine: Supervisor) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status
        launcher = status.launcher
        for name, text, value in [
            ("engine_up", "Whether the engine process is serving.", self._engine.is_up),
            ("requests_running", "Answers that take part in passes.", status.running),
            ("requests_waiting", "Answers in the queue.", status.waiting),
            ("kv_pages", "Size of the KV pool.", status.pool_pages),
            ("kv_pages_used", "Pages held by requests or by the prefix cache.", status.used_pages),
            ("kv_pages_cached", "Pages held by the prefix cache.", status.cached_pages),
            ("npu_resident_bytes", "Weights held on the NPU.", launcher["resident_bytes"]),
        ]:
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        for name, text, value in [
            ("engine_restarts", "Deaths of the engine process.", self._engine.restarts),
            ("prompt_tokens", "Prompt tokens, cached ones included.", status.prompt_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens that the prefix cache supplied.", status.cached_tokens),
            ("generated_tokens", "Tokens generated.", status.generated_tokens),
            ("passes", "Forward passes.", status.passes),
            ("preemptions", "Answers sent back to the queue for want of KV pages.", status.preemptions),
            ("batch_check_mismatches", "Answers that failed NPU_BATCH_CHECK.", status.batch_check_mismatches),
            ("device_faults", "Launches that failed on the NPU.", launcher["faults"]),
        ]:
            yield CounterMetricFamily(_PREFIX + name, text, value)
        launches = CounterMetricFamily(_PREFIX + "launches", "Launches.", labels=["route"])
        for route, count in launcher["launches"].items():
            launches.add_metric([route], count)
        labels = ["route", "role", "shape", "rows"]
        costs = GaugeMetricFamily(_PREFIX + "launch_cost_seconds", "Measured cost of a launch.", labels=labels)
        text = "The NPU's part of a projection's multiplications in the latest pass."
        shares = GaugeMetricFamily(_PREFIX + "npu_share", text, labels=["role", "shape"])
        for shape in launcher["shapes"]:
            size = f"{shape['inputs']}x{shape['outputs']}"
            if shape["last_plan"]:
                shares.add_metric([shape["role"], size], shape["last_plan"]["npu_share"])
            for cost in shape["costs"]:
                costs.add_metric([cost["route"], shape["role"], size, str(cost["rows"])], cost["ms"] / 1e3)
        passes = GaugeMetricFamily(_PREFIX + "decode_pass_seconds", "Recent cost of a decode pass.", labels=["streams"])
        for streams, milliseconds in sorted(status.decode_ms.items()):
            passes.add_metric([str(streams)], milliseconds / 1e3)
        yield from (launches, costs, shares, passes)


class Metrics:
    def __init__(self, engine: Supervisor) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)
        self.requests = Counter(_PREFIX + "http_requests", "Requests answered.", ["path", "status"], registry=registry)
        self.first_token = Histogram(
            _PREFIX + "time_to_first_token_seconds", "Queue and prefill.", buckets=_SECONDS, registry=registry
        )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
