"use strict";

const byText = new Intl.Collator(undefined, { numeric: true }).compare;

// Undefined scores come last in either direction.
function compareCells(a, b, sign) {
  if (!("value" in a.dataset)) return sign * byText(a.textContent, b.textContent);
  const [x, y] = [Number(a.dataset.value), Number(b.dataset.value)];
  return Number.isNaN(x) - Number.isNaN(y) || sign * (x - y) || 0;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const ascending = heading.getAttribute("aria-sort") !== "ascending";
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const [body, column] = [table.tBodies[0], heading.cellIndex];
  const rows = [...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], ascending ? 1 : -1));
  body.replaceChildren(...rows);
}

function filterBy(field) {
  const wanted = field.value.trim().toLowerCase();
  for (const row of document.getElementById(field.dataset.filters).tBodies[0].rows) {
    row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
  }
}

for (const button of document.querySelectorAll("table.sortable th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
for (const field of document.querySelectorAll("input[data-filters]")) {
  field.addEventListener("input", () => filterBy(field));
}
