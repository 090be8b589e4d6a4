import java.util.concurrent.atomic.AtomicLong;

/** Four threads run a loop until it is compiled, and then catch the fault of a null in it. */
public class Jit {
    static int length(int[] values) {
        return values.length;
    }

    static long work(int seed) {
        long sum = 0;
        for (int round = 0; round < 400_000; round++) {
            int[] values = round % 50_000 == 49_999 ? null : new int[(round + seed) % 64];
            try {
                sum += length(values);
            } catch (NullPointerException expected) {
                sum += 1_000_000_000L;
            }
        }
        return sum;
    }

    public static void main(String[] arguments) throws InterruptedException {
        AtomicLong total = new AtomicLong();
        Thread[] threads = new Thread[4];
        for (int i = 0; i < threads.length; i++) {
            int seed = i;
            threads[i] = new Thread(() -> total.addAndGet(work(seed)));
            threads[i].start();
        }
        for (Thread thread : threads) {
            thread.join();
        }
        System.gc();
        System.out.println(total);
    }
}
