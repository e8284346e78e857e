// Finds a road's look-alikes by the rules of `garner search`, and says in what they agree.
const LOOK_ALIKES = 10;
let components;

/** Returns every road's cosine with one. Between unit vectors that is 1 less half the squared distance. */
async function cosinesWith(road) {
  components ??= inflate(data.components);
  const values = new Int8Array((await components).buffer), count = city.ids.length;
  const cosines = new Float32Array(count).fill(1);
  data.steps.forEach((step, component) => {
    const first = component * count, own = values[first + road], weight = (step * step) / 2;
    for (let other = 0; other < count; other++) cosines[other] -= weight * (values[first + other] - own) ** 2;
  });
  return cosines;
}

function isSamePlace(one, other) {
  const name = city.nameOf(one);
  return (name !== null && name === city.nameOf(other)) || metresBetween(lineOf(one), lineOf(other)) <= data.rules.samePlaceM;
}

async function lookAlikes(road, leastMetres) {
  const cosines = await cosinesWith(road), found = [];
  for (const other of Uint32Array.from(city.ids.keys()).sort((a, b) => cosines[b] - cosines[a])) {
    const metres = metresBetween(lineOf(road), lineOf(other));
    if (metres < leastMetres || isSamePlace(road, other) || found.some((one) => isSamePlace(one.road, other))) continue;
    if (found.push({ road: other, cosine: cosines[other], metres }) === LOOK_ALIKES) break;
  }
  return found;
}

/** Returns up to three inputs in which both roads are unusual in the same way, as `Traits.likeness` does. */
async function agreement(one, other) {
  const limit = data.rules.maxDeviations, strengths = [];
  for (const trait of data.traits) {
    const values = await valuesOf(trait.key), [unit, mean, deviation] = trait.scale;
    const isFlag = !columns.get(trait.key).hasNumbers;
    const [a, b] = [values(one), values(other)].map((value) => {
      const number = value === null ? NaN : isFlag ? Number(value === "yes") : value;
      return Math.max(-limit, Math.min(limit, (Math.asinh(number / unit) - mean) / deviation));
    });
    const strength = Math.min(Math.abs(a), Math.abs(b)) * (a * b > 0) - Math.abs(a - b) / 2;
    if (strength > data.rules.notable && !(isFlag && a < 0)) strengths.push({ strength, trait, text: trait.levels[+(a > 0)] });
  }
  const byFamily = new Map();
  for (const { trait, text } of strengths.sort((a, b) => b.strength - a.strength)) {
    if (!byFamily.has(trait.family)) byFamily.set(trait.family, text);
  }
  return [...byFamily.values()].slice(0, 3);
}
