// The controls of the module table: opening and closing rows, sorting, filtering, and grouping repeated modules.
"use strict";

// The rows come with each parent before its descendants.
function readTree(body) {
  const root = { body, children: [] };
  const path = [root];
  for (const row of body.querySelectorAll("tr[data-depth]")) {
    const words = `${row.dataset.name} ${row.querySelector("small").textContent}`.toLowerCase();
    const node = { row, words, toggle: row.querySelector("button"), children: [] };
    path.length = Number(row.dataset.depth) + 1;
    path.at(-1).children.push(node);
    path.push(node);
  }
  return root;
}

const descendants = (node) => node.children.flatMap((child) => [child, ...descendants(child)]);
const isOpen = (node) => node.toggle?.getAttribute("aria-expanded") === "true";
const setOpen = (node, opens) => node.toggle?.setAttribute("aria-expanded", opens);

// A number in a name also finds the row of all its repeats, so "blocks.3.mlp" finds "blocks.*.mlp", and the other way.
function patternFor(wanted) {
  const parts = wanted.split(".").map((part, _, all) => {
    if (part === "*") return "(\\d+|\\*)";
    return /^\d+$/.test(part) && all.length > 1 ? `(${part}|\\*)` : part.replace(/[^\w\s]/g, "\\$&");
  });
  return new RegExp(parts.join("\\."));
}

function runModuleTable(table) {
  const trees = [...table.tBodies].map(readTree);
  const nodes = trees.flatMap(descendants);
  const parents = nodes.filter((node) => node.toggle);
  const headings = [...table.tHead.rows[0].cells];
  const [filter, sort, expand, repeats, noMatch] = ["filter", "sort", "expand", "repeats", "no-match"].map((name) => document.getElementById(`module-${name}`));

  function showRows() {
    const visit = (parent, isShown) => {
      for (const node of parent.children) {
        node.row.hidden = !isShown || node.isFilteredOut;
        visit(node, !node.row.hidden && isOpen(node));
      }
    };
    for (const tree of trees) visit(tree, true);
    const wanted = filter.value.trim();
    const hasMatch = trees.some((tree) => !tree.body.hidden && tree.children.some((node) => !node.isFilteredOut));
    noMatch.textContent = hasMatch ? "" : `No module in this table has “${wanted}” in its name or class.`;
    for (const row of table.querySelectorAll(".sum:not(.left-out)")) row.hidden = wanted !== "";
    if (expand) expand.textContent = parents.every(isOpen) ? "Collapse all" : "Expand all";
  }

  // A match is shown under its ancestors, which are opened for it. Clearing the filter closes them again.
  function applyFilter() {
    const wanted = filter.value.trim().toLowerCase();
    const pattern = patternFor(wanted);
    for (const node of nodes.toReversed()) {
      const holdsMatch = node.children.some((child) => !child.isFilteredOut);
      node.isFilteredOut = !holdsMatch && !pattern.test(node.words);
      node.wasOpen ??= isOpen(node);
      setOpen(node, wanted ? holdsMatch : node.wasOpen);
      if (!wanted) node.wasOpen = null;
    }
    showRows();
  }

  // Children stay under their parent, and are sorted among themselves.
  function sortBy(column) {
    const current = headings[column].getAttribute("aria-sort");
    const ascends = current ? current === "descending" : column === 0;
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[column].setAttribute("aria-sort", ascends ? "ascending" : "descending");
    sort.value = column;
    // A narrow screen has room for one column of figures.
    for (const row of column ? table.rows : []) {
      for (const cell of row.cells) cell.classList.toggle("chosen", cell.cellIndex === column);
    }
    const names = new Intl.Collator("en", { numeric: true });
    const value = (node) => node.row.cells[column].dataset.value;
    const order = (a, b) => (column ? value(a) - value(b) : names.compare(a.row.dataset.name, b.row.dataset.name));
    for (const node of [...trees, ...parents]) node.children.sort((a, b) => (ascends ? order(a, b) : order(b, a)));
    for (const tree of trees) tree.body.prepend(...descendants(tree).map((node) => node.row));
  }

  for (const node of parents) {
    node.toggle.addEventListener("click", () => {
      setOpen(node, !isOpen(node));
      showRows();
    });
  }
  expand?.addEventListener("click", () => {
    const opens = !parents.every(isOpen);
    for (const node of parents) setOpen(node, opens);
    showRows();
  });
  repeats?.addEventListener("change", () => {
    trees[0].body.hidden = !repeats.checked;
    trees[1].body.hidden = repeats.checked;
    showRows();
  });
  headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(column)));
  sort.addEventListener("change", () => sortBy(Number(sort.value)));
  filter.addEventListener("input", applyFilter);
  showRows();
}

document.querySelectorAll("#module-table").forEach(runModuleTable);
