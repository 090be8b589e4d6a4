// A small script: arrays, a map, a regular expression and JSON.
const words = Array.from({ length: 20000 }, (_, index) => ((index * 48271) % 1000003).toString(16));
const counts = new Map();
for (const word of words.filter((word) => /[a-f]\d/.test(word)).sort()) {
  counts.set(word[0], (counts.get(word[0]) ?? 0) + 1);
}
console.log(JSON.stringify(Object.fromEntries(counts)));
