/** Ids and SHA-256. `crypto.randomUUID` and `crypto.subtle` are missing from pages served over plain HTTP. */

/** @param {Iterable<number>} words */
const hex = (words) => Array.from(words, (word) => (word >>> 0).toString(16).padStart(8, "0")).join("");

export function newId() {
  return hex(crypto.getRandomValues(new Uint32Array(4)));
}

/** @type {number[]} */
const PRIMES = [];
for (let n = 2; PRIMES.length < 64; n++) if (PRIMES.every((prime) => n % prime)) PRIMES.push(n);

// FIPS 180-4 takes its constants from the first 32 bits of the fractions of roots of primes.
const INITIAL = Int32Array.from(PRIMES.slice(0, 8), (prime) => (Math.sqrt(prime) % 1) * 2 ** 32);
const ROUNDS = Int32Array.from(PRIMES, (prime) => (Math.cbrt(prime) % 1) * 2 ** 32);
const SLICE_BYTES = 2 ** 20;

/**
 * Reads a slice at a time, so that the page stays responsive.
 *
 * @param {Blob} blob
 */
export async function sha256(blob) {
  const padding = new DataView(new ArrayBuffer(9 + ((55 - blob.size) & 63)));
  padding.setUint8(0, 0x80);
  padding.setBigUint64(padding.byteLength - 8, BigInt(blob.size * 8));
  const padded = new Blob([blob, padding]);
  const state = INITIAL.slice();
  for (let start = 0; start < padded.size; start += SLICE_BYTES) {
    compress(state, new DataView(await padded.slice(start, start + SLICE_BYTES).arrayBuffer()));
  }
  return hex(state);
}

/**
 * @param {number} word
 * @param {number} bits
 */
const rotate = (word, bits) => (word >>> bits) | (word << (32 - bits));

/**
 * @param {Int32Array} state
 * @param {DataView} blocks
 */
function compress(state, blocks) {
  const w = new Int32Array(64);
  for (let start = 0; start < blocks.byteLength; start += 64) {
    let [a, b, c, d, e, f, g, h] = state;
    for (let i = 0; i < 64; i++) {
      if (i < 16) {
        w[i] = blocks.getInt32(start + 4 * i);
      } else {
        const x = w[i - 15];
        const y = w[i - 2];
        const s0 = rotate(x, 7) ^ rotate(x, 18) ^ (x >>> 3);
        const s1 = rotate(y, 17) ^ rotate(y, 19) ^ (y >>> 10);
        w[i] = w[i - 16] + s0 + w[i - 7] + s1;
      }
      const t1 = (h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + ROUNDS[i] + w[i]) | 0;
      const t2 = ((rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c))) | 0;
      h = g;
      g = f;
      f = e;
      e = (d + t1) | 0;
      d = c;
      c = b;
      b = a;
      a = (t1 + t2) | 0;
    }
    [a, b, c, d, e, f, g, h].forEach((word, i) => (state[i] += word));
  }
}
