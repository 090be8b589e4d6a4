import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/** A small program: collections, a lambda and formatted output. */
public class Words {
    public static void main(String[] arguments) {
        List<String> words = new ArrayList<>();
        for (long index = 0; index < 20_000; index++) {
            words.add(Long.toHexString(index * 48271 % 1000003));
        }
        Map<Character, Integer> counts = new TreeMap<>();
        for (String word : words) {
            counts.merge(word.charAt(0), 1, Integer::sum);
        }
        System.out.printf("%d words: %s%n", words.size(), counts);
    }
}
