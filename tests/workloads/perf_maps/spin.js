// Computes for long enough that the inner function is compiled.
function spin(steps) {
  let sum = 0;
  for (let step = 0; step < steps; step++) sum = (sum * 31 + step) % 1000003;
  return sum;
}

function outer() {
  let sum = 0;
  for (let round = 0; round < 100; round++) sum += spin(1000000);
  return sum;
}

console.log(outer());
