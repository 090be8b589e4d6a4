// Computes for long enough that the inner method is compiled.
public class Spin {
    static long spin(int steps) {
        long sum = 0;
        for (int step = 0; step < steps; step++) sum = (sum * 31 + step) % 1000003;
        return sum;
    }

    static long outer() {
        long sum = 0;
        for (int round = 0; round < 100; round++) sum += spin(10000);
        return sum;
    }

    public static void main(String[] arguments) {
        long sum = 0;
        for (int round = 0; round < 300; round++) sum += outer();
        System.out.println(sum);
    }
}
