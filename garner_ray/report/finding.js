// Finds streets by name, whatever the case and the accents, or a road by its id.
const MOST_FOUND = 8;
// Unicode does not split these letters into a plain one and an accent.
const PLAIN_LETTERS = { ß: "ss", ø: "o", ł: "l", đ: "d", ħ: "h", ı: "i", æ: "ae", œ: "oe", "’": "'", ς: "σ" };
let streetNames;

function plain(text) {
  const letters = text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s-]+/g, " ").trim();
  return letters.replace(/[ßøłđħıæœ’ς]/g, (letter) => PLAIN_LETTERS[letter]);
}

/** Returns each name that has all the words of a query, once and with its roads. Whole and short matches come first. */
function namesLike(query) {
  streetNames ??= [...Map.groupBy(city.roadsOf.map((roads) => roads[0]), city.nameOf)]
    .filter(([name]) => name !== null)
    .map(([name, roads]) => ({ name, roads, text: plain(name) }));
  const text = plain(query), words = text.split(" "), rank = (one) => 1000 * !one.text.includes(text) + one.text.length;
  return streetNames.filter((one) => words.every((word) => one.text.includes(word))).sort((a, b) => rank(a) - rank(b));
}

function listFound() {
  const query = byId("query").value.trim(), road = query ? city.ids.indexOf(query) : -1;
  const found = road >= 0 ? [{ name: titleOf(road), roads: [road] }] : query ? namesLike(query) : [];
  const items = found.slice(0, MOST_FOUND).map(({ name, roads }) => {
    const onclick = () => {
      const centre = map.getCenter().toArray(), away = (one) => metresToLine(centre, lineOf(one));
      byId("query").value = "";
      listFound();
      choose(roads.reduce((a, b) => (away(b) < away(a) ? b : a)), { moves: true });
    };
    return element("li", {}, element("button", { type: "button", onclick }, name));
  });
  byId("found").replaceChildren(...items);
  const more = found.length > MOST_FOUND ? `${found.length} streets match. Type more to narrow them.` : "";
  byId("found-note").textContent = query && !found.length ? `No street is found for “${query}”.` : more;
}

function moveAmongFound(event) {
  const stops = [byId("query"), ...byId("found").querySelectorAll("button")], step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
}
