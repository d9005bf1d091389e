// Sorting, searching and unfolding the tables, whose rows are all in the page already.

const collator = new Intl.Collator("en", { numeric: true });

class TablePanel {
  constructor(panel) {
    this.id = panel.id;
    this.folded = Number(panel.dataset.shown);
    [this.body, this.search, this.status, this.more] = ["tbody", "input", "[role=status]", ".more"].map(
      (selector) => panel.querySelector(selector),
    );
    this.headings = [...panel.querySelectorAll("th")];
    this.original = [...this.body.rows];
    for (const heading of this.headings) {
      heading.tabIndex = 0;
      heading.addEventListener("click", () => this.sortBy(heading));
      heading.addEventListener("keydown", (event) => event.key === "Enter" && this.sortBy(heading));
    }
    this.search?.addEventListener("input", () => this.change({ find: this.search.value || null, all: null }));
    this.more.addEventListener("click", () => this.change({ all: this.state("all") ? null : 1 }));
    addEventListener("addresschange", () => this.show());
  }

  state(name) {
    return address.get(`${this.id}-${name}`);
  }

  change(state) {
    address.set(
      Object.fromEntries(Object.entries(state).map(([name, value]) => [`${this.id}-${name}`, value])),
    );
    this.show();
  }

  sortBy(heading) {
    const descending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.matches(".number");
    this.change({ sort: `${heading.cellIndex},${descending ? -1 : 1}` });
  }

  /** Sorts the rows as the address says. False if they are in their first order. */
  sort() {
    const [column, direction] = address.numbers(`${this.id}-sort`);
    const heading = this.headings[column];
    if (this.state("sort") !== (this.sortedBy ?? null)) {
      const order = heading && rowOrder(column, heading.matches(".number"), direction);
      this.body.append(...(heading ? [...this.original].sort(order) : this.original));
      for (const other of this.headings) other.ariaSort = null;
      if (heading) heading.ariaSort = direction < 0 ? "descending" : "ascending";
      this.sortedBy = this.state("sort");
    }
    return Boolean(heading);
  }

  show() {
    const [sorted, query, unfolded] = [this.sort(), this.state("find") ?? "", this.state("all")];
    if (this.search) this.search.value = query;
    const rows = [...this.body.rows];
    const { exact, all } = matchingRows(rows, query.trim().toLowerCase());
    const found = exact.length && !unfolded ? exact : all;
    // Folded, it shows the most important rows, or the first of those that were sorted or found.
    const first =
      sorted || query ? found.slice(0, this.folded) : found.filter((row) => row.dataset.rank < this.folded);
    const shown = new Set(unfolded ? found : first);
    for (const row of rows) {
      const current = row.classList.toggle("current", leadsHere(row.querySelector("a")));
      row.hidden = !shown.has(row) && !(current && !query);
    }
    this.status.textContent = !query
      ? ""
      : !all.length
        ? `Nothing matches “${query}”.`
        : `${counted(found.length, "row")}.`;
    this.more.hidden = unfolded ? all.length <= this.folded && !exact.length : all.length === shown.size;
    this.more.textContent = unfolded
      ? "Show fewer"
      : `Show all ${count(all.length)}${query && " that contain it"}`;
  }
}

/** The rows in which a whole cell is the query, such as a verdict, and all those that hold it anywhere. */
function matchingRows(rows, query) {
  if (!query) return { exact: [], all: rows };
  const textCells = (row) => [...row.cells].filter((cell) => cell.matches(".name, :not(.number)"));
  const holds = (cell) => `${cell.textContent}\n${cell.title}`.toLowerCase().includes(query);
  const all = rows.filter((row) => textCells(row).some(holds));
  const exact = all.filter((row) => textCells(row).some((cell) => cell.textContent.toLowerCase() === query));
  return { exact: exact.length < all.length ? exact : [], all };
}

/** Whether the page now shows what this link leads to. */
function leadsHere(link) {
  const fields = link ? Object.entries(placeOf(link)).filter(([key]) => key !== "show") : [];
  return fields.length > 0 && fields.every(([key, value]) => address.get(key) === value);
}

/** Unknown values come last in both directions. */
function rowOrder(column, numeric, direction) {
  return (rowA, rowB) => {
    const [a, b] = [rowA.cells[column], rowB.cells[column]];
    if (!numeric) return direction * collator.compare(a.textContent, b.textContent);
    const [x, y] = [Number(a.dataset.value), Number(b.dataset.value)];
    return Number.isNaN(x) - Number.isNaN(y) || direction * (x - y) || 0;
  };
}
