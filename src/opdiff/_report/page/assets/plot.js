// Each op's errors along the run, on a log scale. Zero and infinity have lanes of their own.

const MARGIN = { left: 48, right: 10, top: 20, bottom: 20 };
const LANE = 18;
const MOST_DECADES = 24;
const FEWEST_ROWS = 12;

// In drawing order. Each has its own shape, so that colour is not the only clue.
const MARKS = {
  relative_l2: ["■", (c, x, y, r) => c.fillRect(x - r - 1, y - r - 1, 2 * r + 2, 2 * r + 2)],
  compiled: [
    "◆",
    (c, x, y, r) => {
      c.beginPath();
      for (const [right, down] of [[0, -1], [1, 0], [0, 1], [-1, 0]])
        c.lineTo(x + right * (r + 2), y + down * (r + 2));
      c.fill();
    },
  ],
  budget: ["━", (c, x, y, r) => c.fillRect(x - r - 1.5, y - 1, 2 * r + 3, 2)],
  inherited_error: [
    "▲",
    (c, x, y, r) => {
      c.beginPath();
      c.moveTo(x, y - r - 0.5);
      c.lineTo(x + r, y + r);
      c.lineTo(x - r, y + r);
      c.fill();
    },
  ],
  own_error: [
    "●",
    (c, x, y, r) => {
      c.beginPath();
      c.arc(x, y, r, 0, 7);
      c.fill();
    },
  ],
};

class Plot {
  constructor(explorer) {
    this.explorer = explorer;
    this.canvas = byId("plot");
    this.listenToPointer();
    const step = (by) => () => explorer.open(this.neighbour(by), "keys");
    onKeys(this.canvas, {
      ArrowLeft: step(-1),
      ArrowRight: step(1),
      Home: () => explorer.open(0),
      End: () => explorer.open(this.ops.length - 1),
      "+": () => this.zoomBy(0.5),
      "=": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      0: () => this.zoom(0, Infinity),
    });
    byId("unzoom").addEventListener("click", () => {
      this.zoom(0, Infinity);
      this.canvas.focus();
    });
    keepDrawn(this.canvas, () => this.draw());
  }

  show(ops) {
    this.ops = ops;
    this.series = new Set(ops.known);
    const toggles = ops.known.map((name) => {
      const onchange = () => {
        if (!this.series.delete(name)) this.series.add(name);
        this.draw();
      };
      const mark = element("span", { "aria-hidden": true }, MARKS[name][0]);
      mark.style.color = `var(--${name})`;
      const box = element("input", { type: "checkbox", checked: "", onchange });
      return element("label", {}, box, mark, ERRORS[name]);
    });
    byId("legend").replaceChildren(...toggles);
    [this.first, this.count] = [0, ops.length];
    byId("unzoom").hidden = true;
  }

  listenToPointer() {
    const canvas = this.canvas;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      this.dragFrom = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const isDrag = Math.abs(event.offsetX - this.dragFrom) > 5;
      this.hovered = isDrag ? undefined : this.nearest(event.offsetX, event.offsetY);
      this.drawMarkers(isDrag ? event.offsetX : undefined);
    });
    canvas.addEventListener("pointerup", (event) => {
      const [from, to] = [this.dragFrom, event.offsetX];
      this.dragFrom = undefined;
      if (Math.abs(to - from) > 5) {
        const first = this.rowAt(Math.min(from, to));
        this.zoom(first, this.rowAt(Math.max(from, to)) - first + 1);
      } else if (from !== undefined) {
        this.explorer.open(this.nearest(to, event.offsetY));
        byId("detail").firstChild.scrollIntoView({ block: "nearest" });
      }
    });
    for (const type of ["pointerleave", "pointercancel"]) {
      canvas.addEventListener(type, () => {
        this.hovered = this.dragFrom = undefined;
        this.drawMarkers();
      });
    }
  }

  // The next op in that direction that passes the filters.
  neighbour(by) {
    const { row, passes } = this.explorer;
    for (let next = row + by; next in passes; next += by) if (passes[next]) return next;
    return row;
  }

  zoom(first, count) {
    const total = this.ops.length;
    this.count = Math.min(Math.max(Math.round(count), FEWEST_ROWS), total);
    this.first = clamp(Math.round(first), 0, total - this.count);
    byId("unzoom").hidden = this.count === total;
    this.draw();
  }

  zoomBy(factor) {
    this.zoom(this.explorer.row - (this.count * factor) / 2, this.count * factor);
  }

  reveal(row) {
    this.hovered = undefined;
    if (!this.shows(row)) this.zoom(row - this.count / 2, this.count);
    else this.drawMarkers();
  }

  shows(row) {
    return row >= this.first && row < this.first + this.count;
  }

  x(row) {
    return MARGIN.left + ((row - this.first + 0.5) * this.width) / this.count;
  }

  rowAt(x) {
    const offset = Math.floor(((x - MARGIN.left) / this.width) * this.count);
    return this.first + clamp(offset, 0, this.count - 1);
  }

  y(error) {
    if (error === 0) return this.bottom - LANE / 2;
    if (error === Infinity) return MARGIN.top + LANE / 2;
    const share = Math.max(Math.log10(error) - this.low, 0) / (this.high - this.low);
    return this.bottom - LANE - 4 - share * (this.bottom - MARGIN.top - 2 * LANE - 8);
  }

  // A finding wins among points that lie on top of each other.
  nearest(x, y) {
    let [best, least] = [this.rowAt(x), 14];
    for (let row = this.rowAt(x - least), last = this.rowAt(x + least); row <= last; row++) {
      if (!this.explorer.passes[row]) continue;
      for (const name of this.series) {
        const apart = Math.hypot(this.x(row) - x, this.y(this.ops[name][row]) - y);
        const distance = apart - (this.ops.isBlamed(row) ? 2 : 0);
        if (distance < least) [best, least] = [row, distance];
      }
    }
    return best;
  }

  fit() {
    this.width = this.canvas.clientWidth - MARGIN.left - MARGIN.right;
    this.bottom = this.canvas.clientHeight - MARGIN.bottom;
    let [least, most] = [Infinity, 0];
    for (const name of this.series) {
      for (const error of this.ops[name].subarray(this.first, this.first + this.count)) {
        if (error > 0 && error < least) least = error;
        if (error > most && error < Infinity) most = error;
      }
    }
    this.high = most ? Math.ceil(Math.log10(most)) : 0;
    this.low = clamp(
      most ? Math.floor(Math.log10(least)) : -8,
      this.high - MOST_DECADES,
      this.high - 2,
    );
    this.isCut = least < 10 ** this.low;
  }

  draw() {
    if (!this.ops || !this.canvas.clientWidth) return;
    this.fit();
    const context = freshContext(this.canvas);
    context.font = `11px ${getComputedStyle(this.canvas).fontFamily}`;
    context.textBaseline = "middle";
    this.drawAxes(context);
    this.drawPhases(context);
    this.drawFindings(context);
    for (const passing of [0, 1]) {
      for (const name in MARKS) if (this.series.has(name)) this.drawSeries(context, name, passing);
    }
    context.globalAlpha = 1;
    if (this.series.has("own_error")) this.drawOverBudget(context);
    this.backdrop = context.getImageData(0, 0, this.canvas.width, this.canvas.height);
    this.drawMarkers();
  }

  drawAxes(context) {
    const label = (text, x, y, align) => {
      context.fillStyle = theme.colour("quiet");
      context.textAlign = align;
      context.fillText(text, x, y);
    };
    context.fillStyle = theme.colour("sunken");
    for (const top of [MARGIN.top, this.bottom - LANE])
      context.fillRect(MARGIN.left, top, this.width, LANE);
    label("NaN, ∞", MARGIN.left - 5, this.y(Infinity), "right");
    label("0", MARGIN.left - 5, this.y(0), "right");
    for (let power = this.low; power <= this.high; power += Math.ceil((this.high - this.low) / 9)) {
      const y = Math.round(this.y(10 ** power));
      const text = `${this.isCut && power === this.low ? "≤" : ""}${power ? `1e${power}` : 1}`;
      label(text, MARGIN.left - 5, y, "right");
      context.fillStyle = theme.colour("line");
      context.fillRect(MARGIN.left, y, this.width, 1);
    }
    const gap = Math.ceil((this.count * 90) / this.width);
    for (let row = this.first; row < this.first + this.count - gap / 3; row += gap) {
      const isCovered = this.ops.findings.some(
        (f) => !f.number && Math.abs(this.x(f.row) - this.x(row)) < 54,
      );
      if (isCovered || !this.ops.candidate.has(row)) continue;
      label(
        `op ${grouped(this.ops.candidate.index[row])}`,
        this.x(row),
        this.bottom + 11,
        "center",
      );
    }
  }

  // The stretches of rows in view that have one value in each of these columns.
  runs(...columns) {
    const found = [];
    const end = this.first + this.count;
    for (let from = this.first, to = from; from < end; from = to) {
      while (to < end && columns.every((column) => column[to] === column[from])) to++;
      found.push({ row: from, left: this.x(from - 0.5), right: this.x(to - 0.5) });
    }
    return found;
  }

  // A band above the plot, coloured by phase. Of many steps, only every fifth or so is marked.
  drawPhases(context) {
    const { phase, step } = this.ops;
    const [phases, steps] = [this.runs(phase, step), this.runs(step)];
    for (const { row, left, right } of phases) {
      context.fillStyle = theme.colour(this.ops.text("phase", row));
      context.fillRect(left, 0, right - left, MARGIN.top - 3);
      context.fillStyle = theme.colour("line");
      if (phases.length < 20) context.fillRect(Math.round(left), 0, 1, this.bottom);
    }
    const least = (steps.length * 64) / this.width;
    const strides = [1, 2, 5, 10].map((n) => n * 10 ** Math.max(Math.floor(Math.log10(least)), 0));
    const stride = strides.find((n) => n >= least);
    const marked = new Set(steps.map(({ row }) => row).filter((row) => step[row] % stride === 0));
    let free = 0;
    context.textAlign = "left";
    for (const { row, left, right } of phases) {
      const name = this.ops.text("phase", row);
      const fits = (text) => left + context.measureText(text).width + 8 < right;
      const full = marked.has(row) ? `step ${step[row]}, ${name}` : name;
      const text = right - left > 30 && fits(full) ? full : marked.has(row) && `step ${step[row]}`;
      const end = left + context.measureText(text).width + 6;
      if (!text || left < free || end > this.canvas.clientWidth) continue;
      context.fillStyle = theme.colour("quiet");
      if (marked.has(row) && row > this.first)
        context.fillRect(Math.round(left), 0, 1, this.bottom);
      context.fillStyle = theme.colour("text");
      context.fillText(text, left + 4, MARGIN.top / 2 - 1);
      free = end;
    }
  }

  drawFindings(context) {
    for (const { row, number } of this.ops.findings) {
      if (!this.shows(row)) continue;
      context.fillStyle = theme.colour("bad");
      const x = this.x(row);
      context.globalAlpha = 0.55;
      context.fillRect(x - 0.75, MARGIN.top, 1.5, this.bottom - MARGIN.top);
      context.globalAlpha = 1;
      if (number > 0) continue;
      const middle = clamp(x, 24, this.canvas.clientWidth - 24);
      context.beginPath();
      context.roundRect(middle - 23, this.bottom + 3, 46, 16, 4);
      context.fill();
      context.fillStyle = theme.colour("card");
      context.textAlign = "center";
      context.fillText("culprit", middle, this.bottom + 11.5);
    }
  }

  // One mark for each small square that has any point in it, so many ops cost no more to draw.
  drawSeries(context, name, passing) {
    const radius = clamp((0.4 * this.width) / this.count, 1.3, 3);
    const side = this.count > 4 * this.width ? 3 : 1;
    const across = Math.ceil(this.canvas.clientWidth / side);
    const taken = new Uint8Array(across * this.canvas.clientHeight);
    const [errors, passes, mark] = [this.ops[name], this.explorer.passes, MARKS[name][1]];
    context.fillStyle = theme.colour(name);
    context.globalAlpha =
      (passing ? 0.9 : 0.12) * (name === "relative_l2" && this.series.size > 1 ? 0.4 : 1);
    for (let row = this.first; row < this.first + this.count; row++) {
      if (passes[row] !== passing || !(errors[row] >= 0)) continue;
      const [x, y] = [this.x(row), this.y(errors[row])];
      const square = Math.floor(y / side) * across + Math.floor(x / side);
      if (!taken[square]) mark(context, x, y, radius);
      taken[square] = 1;
    }
  }

  // A finding names only the first of its ops. These rings show them all, however long the run.
  drawOverBudget(context) {
    const { own_error: errors, budget } = this.ops;
    const taken = new Set();
    context.fillStyle = theme.colour("own_error");
    context.strokeStyle = theme.colour("bad");
    context.lineWidth = 2;
    for (let row = this.first; row < this.first + this.count; row++) {
      if (!(errors[row] > budget[row] && this.explorer.passes[row])) continue;
      const [x, y] = [this.x(row), this.y(errors[row])];
      const square = `${x >> 1} ${y >> 1}`;
      if (taken.has(square)) continue;
      taken.add(square);
      MARKS.own_error[1](context, x, y, 4);
      context.stroke();
    }
  }

  drawMarkers(dragTo) {
    if (!this.backdrop) return;
    const context = this.canvas.getContext("2d");
    context.putImageData(this.backdrop, 0, 0);
    context.lineWidth = 1.5;
    for (const [row, colour] of [
      [this.hovered, "quiet"],
      [this.explorer.row, "text"],
    ]) {
      if (!this.shows(row)) continue;
      context.strokeStyle = context.fillStyle = theme.colour(colour);
      context.fillRect(this.x(row) - 1, this.bottom - 4, 2, 7);
      for (const name of this.series) {
        context.beginPath();
        context.arc(this.x(row), this.y(this.ops[name][row]), 7, 0, 7);
        context.stroke();
      }
    }
    if (dragTo !== undefined) {
      context.fillStyle = theme.colour("accent");
      context.globalAlpha = 0.15;
      context.fillRect(this.dragFrom, MARGIN.top, dragTo - this.dragFrom, this.bottom - MARGIN.top);
      context.globalAlpha = 1;
    }
    byId("plot-readout").textContent = this.describe(this.hovered ?? this.explorer.row);
  }

  describe(row) {
    const ops = this.ops;
    const known = ops.known.filter((name) => !Number.isNaN(ops[name][row]));
    const figures = known.map(
      (name) => `${SHORT_TITLES[name].toLowerCase()} ${figure(ops[name][row])}`,
    );
    const what = `op ${ops.sideOf(row).index[row]} ${ops.name(row)} ${ops.text("module", row)}`;
    return `${what.trimEnd()}: ${figures.join(", ") || ops.verdict(row)}`;
  }
}
