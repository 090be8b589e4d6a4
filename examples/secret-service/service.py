"""Keeps secrets in SQLite, and serves them over HTTPS. It knows nothing of enclaves."""

import sqlite3
import ssl
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """The host reads stderr."""

    def do_PUT(self) -> None:
        value = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.answer("replace into secrets values (?, ?) returning 'stored'", self.path[1:], value)

    def do_GET(self) -> None:
        self.answer("select value from secrets where name = ?", self.path[1:])

    def answer(self, query: str, *values: str) -> None:
        try:
            with sqlite3.connect("data/secrets.db") as database:
                database.execute("create table if not exists secrets(name primary key, value)")
                lines = [row[0] for row in database.execute(query, values)]
            status = HTTPStatus.OK if lines else HTTPStatus.NOT_FOUND
        except sqlite3.Error as error:
            status, lines = HTTPStatus.INTERNAL_SERVER_ERROR, [f"the database is damaged: {error}"]
        body = "\n".join(lines).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(handler: type[Handler]) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/run/ratel/certificate.pem", "/run/ratel/key.pem")
    with TCPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        print("listening on", server.server_address[1], flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve(Handler)
