// Code that is optimised, thrown away and optimised again; a worker; timers and pooled file I/O.
const { readFile } = require("fs/promises");
const { Worker, isMainThread, parentPort } = require("worker_threads");

function mix(points) {
  let sum = 0;
  for (const point of points) sum = (sum * 31 + point.x + point.y) % 1000003;
  return sum;
}

function work() {
  let total = 0;
  for (const shape of [(i) => ({ x: i, y: 1 }), (i) => ({ y: 0.5, z: 0, x: i })]) {
    for (let round = 0; round < 200; round++) {
      total += mix(Array.from({ length: 2000 }, (_, i) => shape(i + round)));
    }
  }
  return total + "ratel ".repeat(5000).match(/t(e|a)l/g).length;
}

if (isMainThread) {
  const fromWorker = new Promise((done) => new Worker(__filename).once("message", done));
  const later = new Promise((done) => setTimeout(done, 10, "later"));
  const size = readFile(__filename).then((bytes) => bytes.length);
  Promise.all([work(), fromWorker, later, size]).then(console.log);
} else {
  parentPort.postMessage(work());
}
