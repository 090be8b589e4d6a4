// Serves one small page with the standard library. Its arguments are a port and the page's file.
const [port, file] = process.argv.slice(2);
const page = require("fs").readFileSync(file);
const server = require("http").createServer((_, reply) => reply.end(page));
server.keepAliveTimeout = 0;
server.listen(Number(port), "127.0.0.1", 2000);
