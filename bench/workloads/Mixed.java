import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.IntStream;

/** `Mixed ROUNDS THREADS`: collections, text, virtual calls and garbage, for the JIT to compile. */
public class Mixed {
    interface Shape {
        long area();
    }

    record Square(long side) implements Shape {
        public long area() {
            return side * side;
        }
    }

    record Rectangle(long width, long height) implements Shape {
        public long area() {
            return width * height;
        }
    }

    record Pair(Shape left, Shape right) implements Shape {
        public long area() {
            return left.area() + right.area();
        }
    }

    static final Pattern LETTER_THEN_DIGIT = Pattern.compile("[a-f]\\d");

    static Shape tree(int depth, long seed) {
        if (depth == 0) {
            return seed % 3 == 0 ? new Square(seed % 97) : new Rectangle(seed % 89, seed % 13);
        }
        return new Pair(tree(depth - 1, seed * 31 % 1000003), tree(depth - 1, seed + 7));
    }

    static long round(int number) {
        List<String> words = new ArrayList<>();
        for (long index = 0; index < 20_000; index++) {
            words.add(Long.toHexString((index + number) * 48271 % 1000003));
        }
        words.sort(Comparator.comparing(String::length).thenComparing(Comparator.naturalOrder()));
        Map<String, Integer> counts = new HashMap<>();
        for (String word : words) {
            if (LETTER_THEN_DIGIT.matcher(word).find()) {
                counts.merge(word.substring(0, 2), 1, Integer::sum);
            }
        }
        return counts.hashCode() + String.join(",", words).hashCode() + tree(16, number).area();
    }

    public static void main(String[] arguments) throws InterruptedException {
        int rounds = Integer.parseInt(arguments[0]), threads = Integer.parseInt(arguments[1]);
        long[] results = new long[rounds];
        List<Thread> workers = IntStream.range(0, threads).mapToObj(first -> new Thread(() -> {
            for (int number = first; number < rounds; number += threads) {
                results[number] = round(number);
            }
        })).toList();
        workers.forEach(Thread::start);
        for (Thread worker : workers) {
            worker.join();
        }
        System.out.println(java.util.Arrays.stream(results).sum());
    }
}
