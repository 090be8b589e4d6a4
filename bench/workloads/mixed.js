// `mixed.js ROUNDS`: collections, text, method calls and garbage, for the JIT to compile.
class Square {
  constructor(side) {
    this.side = side;
  }
  area() {
    return this.side * this.side;
  }
}

class Pair {
  constructor(left, right) {
    this.left = left;
    this.right = right;
  }
  area() {
    return this.left.area() + this.right.area();
  }
}

function tree(depth, seed) {
  if (depth === 0) return new Square(seed % 97);
  return new Pair(tree(depth - 1, (seed * 31) % 1000003), tree(depth - 1, seed + 7));
}

function round(number) {
  const word = (_, index) => (((index + number) * 48271) % 1000003).toString(16);
  const words = Array.from({ length: 20000 }, word);
  words.sort((one, other) => one.length - other.length || (one < other ? -1 : 1));
  const counts = new Map();
  for (const start of words.filter((it) => /[a-f]\d/.test(it)).map((it) => it.slice(0, 2))) {
    counts.set(start, (counts.get(start) ?? 0) + 1);
  }
  const copy = JSON.parse(JSON.stringify(Object.fromEntries(counts)));
  return Object.values(copy).reduce((sum, count) => sum + count * count) + tree(16, number).area();
}

let sum = 0;
for (let number = 0; number < Number(process.argv[2]); number++) sum += round(number);
console.log(sum);
