"""A server on loopback that speaks as much of S3 as a mirror needs, for answers that no real store gives."""

import hashlib
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from support.servers import BUCKET, s3_variables


class Request(BaseHTTPRequestHandler):
    """One request. `answer` and `refuse` return True, so that a `meddle` function can end with them."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in ({"Content_Length": len(body), "ETag": '"1"'} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def refuse(self, status, code):
        return self.answer(status, f"<Error><Code>{code}</Code></Error>")

    def do_GET(self):
        url = urlsplit(self.path)
        self.key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.headers)
        if self.server.meddle(self):
            return
        if "list-type" in self.query:
            self._list(self.query.get("prefix", ""))
        elif self.query.keys() & {"uploads", "uploadId"}:
            self._multipart()
        else:
            {"GET": self._get, "PUT": self._put}.get(self.command, self._delete)()

    do_PUT = do_POST = do_DELETE = do_GET

    def _get(self):
        if (content := self.server.objects.get(self.key)) is None:
            return self.refuse(404, "NoSuchKey")
        stamp = {"Last_Modified": self.date_time_string(self.server.began)}
        if not (wanted := re.findall(r"\d+", self.headers.get("Range", ""))):
            return self.answer(200, content, **stamp)
        first, last = int(wanted[0]), min(int(wanted[1]), len(content) - 1)
        part = f"bytes {first}-{last}/{len(content)}"
        return self.answer(206, content[first : last + 1], Content_Range=part, **stamp)

    def _put(self):
        if self.headers.get("If-None-Match") and self.key in self.server.objects:
            return self.refuse(412, "PreconditionFailed")
        self.server.objects[self.key] = self.body
        return self.answer(200)

    def _delete(self):
        keys = re.findall("<Key>(.*?)</Key>", self.body.decode()) or [self.key]
        for key in keys:
            self.server.objects.pop(key, None)
        rows = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self.answer(200, f"<DeleteResult>{rows}</DeleteResult>")

    def _multipart(self):
        if "partNumber" in self.query:
            self.server.parts.setdefault(self.key, {})[int(self.query["partNumber"])] = self.body
        elif (parts := self.server.parts.pop(self.key, None)) and self.command == "POST":
            self.server.objects[self.key] = b"".join(parts[number] for number in sorted(parts))
        self.answer(200, "<Result><UploadId>1</UploadId><ETag>1</ETag></Result>")

    def _list(self, prefix):
        when, rows = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.server.began)), set()
        for key, content in list(self.server.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in self.query:
                rows.add(f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                rows.add(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><LastModified>{when}"
                    f"</LastModified><ETag>{hashlib.md5(content).hexdigest()}</ETag></Contents>"
                )
        self.answer(200, f"<ListBucketResult>{''.join(sorted(rows))}</ListBucketResult>")


class StandInBucket(ThreadingHTTPServer):
    """Serves inside a `with` block. Its `meddle` sees each request first, and returns True if it answers."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.objects, self.parts, self.requests, self.began = {}, {}, [], time.time()
        self.meddle = lambda request: False
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.variables = s3_variables(self.server_port) | {"AWS_ENDPOINT_URL": self.endpoint}
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
