// Gives each street its colour in a column, and draws that column's legend.
const NO_VALUE = "#d3d5d8";

/** Resolves to each street's colour. Numbers are the mean of its directions, and a class is the first that is known. */
async function streetColours(column) {
  const values = await valuesOf(column.key), colourOf = new Map(column.classes?.map((one) => [one.value, one.colour]));
  return city.roadsOf.map((roads) => {
    const known = roads.map(values).filter((value) => value !== null);
    if (!known.length) return NO_VALUE;
    if (!column.hasNumbers) return colourOf.get(known[0]) ?? colourOf.get(null);
    const mean = known.reduce((sum, value) => sum + value) / known.length, above = column.breaks.findIndex((one) => mean < one);
    return column.colours.at(above);
  });
}

function swatch(colour) {
  const made = element("i");
  made.style.background = colour;
  return made;
}

async function numberRows(column) {
  const distinct = await unpackJson(column.distinct), ends = [distinct[0], ...column.breaks, distinct.at(-1)];
  return column.colours.map((colour, at) => {
    const isSingle = column.isStepped || distinct.filter((one) => one >= ends[at] && (one < ends[at + 1] || at === column.breaks.length)).length === 1;
    const single = distinct.find((one) => one >= ends[at]);
    if (isSingle) return [colour, valueText(column, single)];
    if (at === column.breaks.length) return [colour, `${valueText(column, ends[at])} or more`];
    return [colour, `${at ? `${numberText(ends[at])} to` : "under"} ${valueText(column, ends[at + 1])}`];
  });
}

async function drawLegend(column, hasGaps) {
  const note = element("p", { className: "quiet" }, column.note);
  if (column.key === "embedding") {
    const grid = element("div", { className: "grid" }, ...column.palette.map(swatch));
    return byId("legend").replaceChildren(grid, note);
  }
  const rows = column.hasNumbers
    ? (await numberRows(column)).reverse()
    : column.classes.map((one) => [one.colour, one.value === null ? "other" : valueText(column, one.value)]);
  if (hasGaps) rows.push([NO_VALUE, column.blank]);
  const items = rows.map(([colour, text]) => element("li", {}, swatch(colour), element("span", {}, text)));
  if (data.removed && column.group === "Change") items.unshift(element("li", {}, element("i", { className: "removed" }), "removed"));
  byId("legend").replaceChildren(element("ul", {}, ...items), note);
}

function listColourings() {
  for (const [group, some] of Map.groupBy(data.columns.filter((column) => column.group), (column) => column.group)) {
    if (group.startsWith("Inputs")) some.sort((a, b) => a.title.localeCompare(b.title, "en", { numeric: true }));
    const options = some.map((column) => element("option", { value: column.key }, column.title));
    byId("colour").append(element("optgroup", { label: group }, ...options));
  }
}
