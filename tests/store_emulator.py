"""An emulator of the XML API of S3 and GCS on loopback, with fault injection.

moto has no GCS dialect, and fake-gcs-server rejects the XML API's uploads.
"""

import dataclasses
import email.utils
import hashlib
import itertools
import threading
import time
from datetime import UTC, datetime
from urllib.parse import quote, unquote

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

PAGE_SIZE = 5
S3_ROOT = "s3://bucket"
GCS_ROOT = "gs://bucket"


@dataclasses.dataclass
class StoredObject:
    data: bytes
    generation: int
    modified: float

    @property
    def etag(self):
        return f'"{hashlib.sha1(self.data).hexdigest()}"'

    @property
    def headers(self):
        return {
            "ETag": self.etag,
            "x-goog-generation": str(self.generation),
            "Last-Modified": email.utils.formatdate(self.modified, usegmt=True),
        }


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class StoreEmulator:
    """One bucket, under any name. `intercept(request, serve)` may replace any response."""

    def __init__(self):
        self.objects = {}
        self.requests = []
        self.intercept = lambda request, serve: serve()
        self._parts = {}
        self._generations = itertools.count(1)
        self._lock = threading.Lock()
        self._server = make_server(
            "127.0.0.1", 0, self._handle_request, threaded=True, request_handler=QuietHandler
        )
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()

    def put_objects(self, data_by_key):
        for key, data in data_by_key.items():
            self.objects[key] = StoredObject(data, next(self._generations), int(time.time()))

    def _handle_request(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        request.key = unquote(environ["RAW_URI"].partition("?")[0][1:].partition("/")[2])
        self.requests.append(request)

        def serve():
            with self._lock:
                return self._route_request(request)

        return self.intercept(request, serve)(environ, start_response)

    def _route_request(self, request):
        if "list-type" in request.args:
            return self._list_objects(request.args)
        if "uploads" in request.args or "uploadId" in request.args:
            return self._upload_multipart(request)
        if request.method == "PUT":
            return self._put_object(request)
        stored = self.objects.get(request.key)
        if stored is None:
            return Response(status=404)
        if request.method == "DELETE":
            del self.objects[request.key]
            return Response(status=204)
        response = Response(stored.data, headers=stored.headers)
        return response.make_conditional(request, True, len(stored.data))

    def _list_objects(self, query):
        prefix = query.get("prefix", "")
        elements = {}
        for key, stored in sorted(self.objects.items()):
            if not key.startswith(prefix):
                continue
            segment, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                name = quote(f"{prefix}{segment}/")
                elements[name] = f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            else:
                modified = datetime.fromtimestamp(stored.modified, UTC).isoformat()
                elements[key] = (
                    f"<Contents><Key>{quote(key)}</Key><ETag>{stored.etag}</ETag>"
                    f"<Size>{len(stored.data)}</Size><LastModified>{modified}</LastModified>"
                    "</Contents>"
                )
        start = int(query.get("continuation-token", 0))
        stop = start + min(PAGE_SIZE, int(query["max-keys"]))
        body = "<EncodingType>url</EncodingType>" + "".join(list(elements.values())[start:stop])
        if stop < len(elements):
            body += f"<NextContinuationToken>{stop}</NextContinuationToken>"
        return Response(f"<ListBucketResult>{body}</ListBucketResult>")

    def _put_object(self, request):
        headers = request.headers
        current = self.objects.get(request.key)
        generation = str(current.generation if current else 0)
        etag = current.etag if current else None
        if (
            headers.get("x-goog-if-generation-match", generation) != generation
            or headers.get("If-Match", etag) != etag
            or (current and "If-None-Match" in headers)
        ):
            return Response(status=412)
        data = request.data
        if source := headers.get("x-goog-copy-source") or headers.get("x-amz-copy-source"):
            data = self.objects[unquote(source).partition("/")[2]].data
        self.put_objects({request.key: data})
        return Response(headers=self.objects[request.key].headers)

    def _upload_multipart(self, request):
        if "uploads" in request.args:
            self._parts[request.key] = {}
            return Response("<Result><UploadId>1</UploadId></Result>")
        if request.method == "PUT":
            self._parts[request.key][int(request.args["partNumber"])] = request.data
            return Response(headers={"ETag": '"part"'})
        parts = sorted(self._parts.pop(request.key).items())
        self.put_objects({request.key: b"".join(data for _, data in parts)})
        stored = self.objects[request.key]
        return Response(f"<Result><ETag>{stored.etag}</ETag></Result>", headers=stored.headers)
