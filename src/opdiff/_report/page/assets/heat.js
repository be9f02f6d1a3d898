// The heat map of a finding: the tensor folded into two dimensions, and a strip for each dimension.

// The first and last of `size` places that fall into this one of `count` cells.
function covered(cell, count, size) {
  return [Math.ceil((cell * size) / count), Math.ceil(((cell + 1) * size) / count) - 1];
}

const spanText = ([first, last]) => (first === last ? `${first}` : `${first}:${last + 1}`);

const cellOf = (place, count, size) => Math.floor((place * count) / size);

function offBy(error, bound = "") {
  if (error === Infinity) return "a NaN or an infinity";
  return error ? `off by ${bound}${figure(error)}` : "equal";
}

class Cells {
  // `describe` gives the elements that a cell covers, and `say` shows that to the reader.
  constructor(errors, width, worst, scale, label, describe, say) {
    Object.assign(this, { errors, width, worst, scale, describe, say });
    this.height = errors.length / width;
    this.cursor = worst.cell;
    this.canvas = element("canvas", { tabindex: 0, role: "application", "aria-label": label });
    this.canvas.addEventListener("pointermove", (event) => {
      const x = Math.floor((event.offsetX / this.canvas.clientWidth) * width);
      const y = Math.floor((event.offsetY / this.canvas.clientHeight) * this.height);
      this.tell(clamp(y, 0, this.height - 1) * width + clamp(x, 0, width - 1));
    });
    this.canvas.addEventListener("focus", () => this.move(0));
    this.canvas.addEventListener("blur", () => this.draw());
    onKeys(this.canvas, {
      ArrowLeft: () => this.move(-1),
      ArrowRight: () => this.move(1),
      ArrowUp: () => this.move(-width),
      ArrowDown: () => this.move(width),
    });
    keepDrawn(this.canvas, () => this.draw());
  }

  move(by) {
    if (this.cursor + by in this.errors) this.cursor += by;
    this.tell(this.cursor);
    this.draw();
  }

  tell(cell) {
    if (cell === this.worst.cell && this.worst.text) return this.say(this.worst.text);
    const error = this.errors[cell];
    const where = this.describe(cell % this.width, Math.floor(cell / this.width));
    this.say(`${cell === this.worst.cell ? "Worst, " : ""}${where}: ${offBy(error, "up to ")}`);
  }

  box(cell) {
    const across = (n) => Math.round((n * this.canvas.clientWidth) / this.width);
    const down = (n) => Math.round((n * this.canvas.clientHeight) / this.height);
    const [x, y] = [cell % this.width, Math.floor(cell / this.width)];
    return [across(x), down(y), across(x + 1) - across(x), down(y + 1) - down(y)];
  }

  draw() {
    if (!this.canvas.clientWidth) return;
    const context = freshContext(this.canvas);
    this.errors.forEach((error, cell) => {
      context.fillStyle = this.scale.colour(error);
      context.fillRect(...this.box(cell));
    });
    const hasFocus = document.activeElement === this.canvas;
    if (hasFocus || this.height > 1) {
      const [x, y, width, height] = this.box(hasFocus ? this.cursor : this.worst.cell);
      context.strokeStyle = theme.colour("accent");
      context.lineWidth = 2;
      context.strokeRect(x - 3, y - 3, width + 6, height + 6);
    }
  }
}

function describeGrid(shape, width, height) {
  const last = shape.findLastIndex((size) => size > 1);
  const leading = shape.slice(0, Math.max(last, 0));
  const rows = leading.reduce((a, b) => a * b, 1);
  const indexOf = (row, columns) => {
    const index = shape.map((_, dim) => (dim === last ? columns : 0));
    for (let dim = leading.length - 1; dim >= 0; dim--) {
      index[dim] = row % leading[dim];
      row = Math.floor(row / leading[dim]);
    }
    return `[${index.join(", ")}]`;
  };
  return (x, y) => {
    const columns = spanText(covered(x, width, shape[last] ?? 1));
    return [...new Set(covered(y, height, rows))].map((row) => indexOf(row, columns)).join(" to ");
  };
}

function gridCellOf(index, shape, width, height) {
  const columns = shape.findLast((size) => size > 1) ?? 1;
  const rows = shape.reduce((a, b) => a * b, 1) / columns;
  const flat = index.reduce((sum, place, dim) => sum * shape[dim] + place, 0);
  const row = cellOf(Math.floor(flat / columns), height, rows);
  return row * width + cellOf(flat % columns, width, columns);
}

function heatLegend(scale, errors) {
  const swatch = (kind) => element("span", { class: `swatch ${kind}` });
  const parts = scale.high ? [figure(scale.low), swatch("ramp"), figure(scale.high)] : [];
  if (errors.includes(0)) parts.push(swatch("equal"), "equal");
  if (errors.includes(Infinity)) parts.push(swatch("special"), "NaN or infinity");
  return element("p", { class: "scale" }, element("span", {}, "Largest absolute error:"), ...parts);
}

function drawHeat(holder) {
  const { shape, width, grid, axes, worst, off } = REPORT.heat[holder.dataset.finding];
  const decoded = (cells) => cells.map((error) => (error < 0 ? Infinity : error));
  const errors = decoded(grid);
  const scale = HeatScale.fitting(errors);
  const readout = element("p", { class: "readout", "aria-live": "polite" });
  const say = (text) => (readout.textContent = text);
  const describe = describeGrid(shape, width, errors.length / width);
  const named = {
    cell: gridCellOf(worst, shape, width, errors.length / width),
    text: `Worst, [${worst.join(", ")}]: ${offBy(decoded([off])[0])}`,
  };
  const map = new Cells(errors, width, named, scale, "Heat map of the error", describe, say);
  map.canvas.style.height = `${clamp(map.height * 14, 28, 128)}px`;
  const dims = Object.keys(axes);
  const folded = dims.length > 2 ? `dims ${dims[0]}–${dims.at(-2)}` : `dim ${dims[0]}`;
  const label = dims.length ? [`${folded} ↓`, element("br", {}), `dim ${dims.at(-1)} →`] : [];
  holder.append(element("span", {}, ...label), map.canvas);
  for (const dim of dims) {
    const count = axes[dim].length;
    const along = (x) => `dim ${dim} at ${spanText(covered(x, count, shape[dim]))}`;
    const [own, title] = [{ cell: cellOf(worst[dim], count, shape[dim]) }, `Error along dim ${dim}`];
    const strip = new Cells(decoded(axes[dim]), count, own, scale, title, along, say);
    holder.append(element("span", {}, `dim ${dim} (${grouped(shape[dim])})`), strip.canvas);
  }
  holder.append(heatLegend(scale, errors), readout);
  map.tell(named.cell);
}
