// The table of ops. Only the rows in view exist, so its cost does not grow with the run.

const ROW_HEIGHT = 26;
const TALLEST = 8e6; // browsers limit an element's height

class Table {
  constructor(explorer) {
    this.explorer = explorer;
    this.holder = byId("table");
    this.head = element("div", { class: "row head", role: "row", "aria-rowindex": 1 });
    this.body = element("div", { role: "rowgroup" });
    this.extent = element(
      "div",
      { class: "extent" },
      element("div", { class: "window" }, this.head, this.body),
    );
    this.holder.append(this.extent);
    this.holder.addEventListener("scroll", () => {
      if (this.holder.scrollTop === this.placedAt) return;
      this.placedAt = undefined;
      this.top = Math.round((this.holder.scrollTop / this.travel || 0) * this.lastTop);
      this.draw();
    });
    const move = (to) => () => {
      const at = to(this.listed.indexOf(explorer.row));
      if (this.listed.length)
        explorer.open(this.listed[clamp(at, 0, this.listed.length - 1)], "keys");
    };
    onKeys(this.holder, {
      ArrowUp: move((at) => at - 1),
      ArrowDown: move((at) => at + 1),
      PageUp: move((at) => at - this.fitting),
      PageDown: move((at) => at + this.fitting),
      Home: move(() => 0),
      End: move(() => Infinity),
    });
    new ResizeObserver(() => this.listed && this.reveal(explorer.row)).observe(this.holder);
  }

  get fitting() {
    return Math.max(Math.floor(this.holder.clientHeight / ROW_HEIGHT) - 1, 1);
  }

  get lastTop() {
    return Math.max(this.listed.length - this.fitting, 0);
  }

  get travel() {
    return Math.min(this.lastTop * ROW_HEIGHT, TALLEST);
  }

  show(ops) {
    this.ops = ops;
    this.sortedBy = null;
    const digits = (side) => String(side.index.reduce((a, b) => Math.max(a, b), 10)).length;
    const ofSide = (side) => [
      {
        title: "#",
        width: `${digits(side) * 7.5 + 14}px`,
        kind: "index number",
        text: (row) => (side.has(row) ? side.index[row] : ""),
      },
      {
        title: side.title,
        width: "4fr",
        text: (row) => ops.texts[side.name[row]].replace(/^aten\./, ""),
      },
    ];
    const errors = ops.known.filter((name) => name !== "budget" || ops.sides.length === 1);
    this.columns = [
      ...ops.sides.flatMap(ofSide),
      {
        title: "Module",
        width: ops.module.some(Boolean) ? "4.5fr" : "64px",
        text: (row) => ops.text("module", row),
      },
      { title: "Step", width: "46px", kind: "number", text: (row) => ops.step[row] },
      { title: "Phase", width: "80px", text: (row) => ops.text("phase", row) },
      ...errors.map((name) => ({
        title: SHORT_TITLES[name],
        width: name === "own_error" ? "66px" : "88px",
        kind: "number",
        sorts: name,
        text: (row) => figure(ops[name][row]),
      })),
      {
        title: "Status",
        width: "minmax(110px, 2.5fr)",
        kind: "status",
        text: (row) => ops.verdict(row),
      },
    ];
    this.holder.style.setProperty(
      "--columns",
      this.columns.map((column) => column.width).join(" "),
    );
    this.extent.style.minWidth = `${this.columns.length * 76}px`;
    this.head.replaceChildren(...this.columns.map((column) => this.heading(column)));
  }

  heading({ title, kind, sorts }) {
    const cell = element("div", { role: "columnheader", class: kind });
    const sort = () => {
      this.sortedBy = this.sortedBy === sorts ? null : sorts;
      for (const other of this.head.children) other.removeAttribute("aria-sort");
      if (this.sortedBy) cell.setAttribute("aria-sort", "descending");
      this.list();
    };
    cell.append(sorts ? link(title, sort) : title);
    return cell;
  }

  list() {
    const { passes } = this.explorer;
    this.listed = new Int32Array(passes.length).map((_, row) => row).filter((row) => passes[row]);
    if (this.sortedBy) {
      const keys = this.ops[this.sortedBy].map((error) =>
        error >= 0 ? Math.min(error, 1e308) : -1,
      );
      this.listed.sort((a, b) => keys[b] - keys[a] || a - b);
    }
    const [count, total] = [this.listed.length, passes.length].map(grouped);
    byId("count").textContent =
      count === total ? `${total} row${total === "1" ? "" : "s"}` : `${count} of ${total}`;
    this.holder.setAttribute("aria-rowcount", this.listed.length + 1);
    this.top = 0;
    this.reveal(this.sortedBy ? -1 : this.explorer.row);
  }

  // A near row scrolls just into view, and a far one to the middle.
  reveal(row) {
    const at = this.listed.indexOf(row);
    if (at >= 0) {
      const near = clamp(this.top, at - this.fitting + 1, at);
      this.top = Math.abs(near - this.top) > 1 ? at - (this.fitting >> 1) : near;
    }
    this.top = clamp(this.top, 0, this.lastTop);
    this.extent.style.height = `${this.holder.clientHeight + this.travel}px`;
    this.holder.scrollTop = (this.top / this.lastTop || 0) * this.travel;
    this.placedAt = this.holder.scrollTop;
    this.draw();
  }

  draw() {
    const shown = [...this.listed.subarray(this.top, this.top + this.fitting)];
    this.body.replaceChildren(...shown.map((row, at) => this.line(row, this.top + at)));
    if (shown.includes(this.explorer.row))
      this.holder.setAttribute("aria-activedescendant", `row-${this.explorer.row}`);
    else this.holder.removeAttribute("aria-activedescendant");
  }

  line(row, position) {
    const status = this.ops.text("status", row);
    const kind =
      this.ops.isBlamed(row)
        ? "guilty"
        : status.startsWith("not compared")
          ? "doubtful"
          : status === "identical"
            ? status
            : "";
    const cells = this.columns.map((column) => {
      const text = column.text(row);
      return element("div", { role: "gridcell", class: column.kind, title: text }, text);
    });
    const attributes = {
      id: `row-${row}`,
      role: "row",
      class: `row ${kind}`,
      "aria-rowindex": position + 2,
      "aria-selected": row === this.explorer.row,
      onclick: () => this.explorer.open(row),
    };
    return element("div", attributes, ...cells);
  }
}
