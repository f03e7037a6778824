"""A real OTLP endpoint, over gRPC or HTTP, that keeps what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc

from tests.support.waiting import free_port


def attributes(message):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in message.attributes}


class Receiver:
    def __init__(self, protocol, most_bytes=4 << 20):
        self.protocol, self.port, self._most_bytes = protocol, free_port(), most_bytes
        self.pushes, self.spans = [], []
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        }

    def __enter__(self):
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def __exit__(self, *error):
        self._stop()

    def points(self, name):
        """The last value of each series, as (attributes, point)."""
        found = {}
        for push in list(self.pushes):
            for metric in push.scope_metrics[0].metrics:
                if metric.name == name:
                    for point in getattr(metric, metric.WhichOneof("data")).data_points:
                        found[str(sorted(attributes(point).items()))] = (attributes(point), point)
        return list(found.values())

    def _take(self, request):
        if isinstance(request, metrics.ExportMetricsServiceRequest):
            self.pushes += request.resource_metrics
            return metrics.ExportMetricsServiceResponse()
        self.spans += [s for r in request.resource_spans for c in r.scope_spans for s in c.spans]
        return traces.ExportTraceServiceResponse()

    def _serve_grpc(self):
        service = type("Service", (), {"Export": lambda _, request, context: self._take(request)})()
        limit = ("grpc.max_receive_message_length", self._most_bytes)
        server = grpc.server(ThreadPoolExecutor(2), options=[limit])
        metrics_grpc.add_MetricsServiceServicer_to_server(service, server)
        traces_grpc.add_TraceServiceServicer_to_server(service, server)
        server.add_insecure_port(f"127.0.0.1:{self.port}")
        server.start()
        return lambda: server.stop(0).wait()

    def _serve_http(self):
        take, most_bytes = self._take, self._most_bytes
        kinds = {
            "/v1/metrics": metrics.ExportMetricsServiceRequest,
            "/v1/traces": traces.ExportTraceServiceRequest,
        }

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if fits := len(body) <= most_bytes:
                    take(kinds[self.path].FromString(body))
                self.send_response(200 if fits else 413)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())
