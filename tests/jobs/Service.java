// Listens on the loopback port in its argument. It keeps a sum in a file, and ends at /stop.
import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.Executors;
import java.util.stream.IntStream;

public class Service {
    static synchronized String add(long number) throws java.io.IOException {
        var path = Path.of("data/sum");
        long sum = number + (Files.exists(path) ? Long.parseLong(Files.readString(path)) : 0);
        Files.writeString(path, Long.toString(sum));
        return "{\"sum\":" + sum + "}";
    }

    public static void main(String[] arguments) throws Exception {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0]));
        var server = HttpServer.create(address, 0);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/", exchange -> {
            var words = exchange.getRequestURI().getPath().split("/");
            var reply = switch (words[1]) {
                case "add" -> add(Long.parseLong(words[2])).getBytes();
                case "work" -> Long.toString(IntStream.range(0, 500_000).parallel()
                    .filter(it -> Integer.toString(it).matches(".*7.*7.*")).count()).getBytes();
                case "child" -> new ProcessBuilder("/bin/echo", "from a child").start()
                    .getInputStream().readAllBytes();
                default -> new byte[0];
            };
            exchange.sendResponseHeaders(200, reply.length == 0 ? -1 : reply.length);
            exchange.getResponseBody().write(reply);
            exchange.close();
            if (words[1].equals("stop"))
                System.exit(0);
        });
        server.start();
    }
}
