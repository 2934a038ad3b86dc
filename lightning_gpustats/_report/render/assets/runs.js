// Sorts the table of runs by the heading that was chosen. A heading holds a button, so the keyboard works too.
"use strict";

const table = document.getElementById("runs");
const headings = [...table.tHead.rows[0].cells];
const words = new Intl.Collator("en", { numeric: true });

// Numbers come before words, and an absent value is last in either direction.
function sortBy(heading) {
  const reversed = { ascending: "descending", descending: "ascending" };
  const direction = reversed[heading.getAttribute("aria-sort")] ?? heading.dataset.first;
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction);
  const sign = direction === "ascending" ? 1 : -1;
  const entries = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[heading.cellIndex];
    return { row, text, value: dataset.value, kind: "value" in dataset ? 0 : text === "-" ? 2 : 1 };
  });
  entries.sort((a, b) => a.kind - b.kind || sign * (a.kind ? words.compare(a.text, b.text) : a.value - b.value));
  table.tBodies[0].replaceChildren(...entries.map((entry) => entry.row));
}

for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
