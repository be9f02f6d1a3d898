// Small things that every view uses. Text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const grouped = (count) => count.toLocaleString("en-US");

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== undefined) made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child !== null && child !== false));
  return made;
}

function link(text, onclick) {
  return element("button", { type: "button", class: "link", onclick }, text);
}

function figure(value) {
  if (Number.isNaN(value)) return "";
  if (value === Infinity) return "∞";
  if (value === 0 || (value >= 0.01 && value < 1000)) return String(Number(value.toPrecision(2)));
  return value.toExponential(1).replace("e+", "e");
}

// With as many digits as it takes to tell nearly all from all.
function percent(share) {
  if (share < 0.995 || share === 1) return `${figure(100 * share)}%`;
  return `${(100 * share).toFixed(Math.ceil(-Math.log10(100 - 100 * share) - 1e-6))}%`;
}

// Calls the action for the key, and keeps the browser from acting on it too.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
    if (isPlain && event.target === target && Object.hasOwn(actions, event.key)) {
      event.preventDefault();
      actions[event.key]();
    }
  });
}

// A canvas cannot read the style sheet, so its colours are looked up, and again for a new theme.
const theme = {
  known: new Map(),
  listeners: [],

  colour(name) {
    if (!this.known.has(name)) {
      const probe = document.body.appendChild(element("span", { hidden: "" }));
      probe.style.color = `var(--${name})`;
      this.known.set(name, getComputedStyle(probe).color);
      probe.remove();
    }
    return this.known.get(name);
  },

  // `share` runs from 0, the coolest, to 1.
  heat(share) {
    const place = clamp(share, 0, 1) * 3;
    const stop = Math.min(Math.floor(place), 2);
    const [a, b] = [stop, stop + 1].map((n) => this.colour(`heat-${n}`).match(/[\d.]+/g));
    return `rgb(${[0, 1, 2].map((c) => +a[c] + (b[c] - a[c]) * (place - stop))})`;
  },

  start() {
    const prefersDark = matchMedia("(prefers-color-scheme: dark)");
    const style = document.documentElement.style;
    const isDark = () => (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches);
    const changed = () => {
      this.known.clear();
      byId("theme").textContent = isDark() ? "Light" : "Dark";
      for (const listener of this.listeners) listener();
    };
    prefersDark.addEventListener("change", changed);
    byId("theme").addEventListener("click", () => {
      style.colorScheme = isDark() ? "light" : "dark";
      changed();
    });
    changed();
  },
};

// Colours errors on a log scale.
class HeatScale {
  constructor(low, high) {
    Object.assign(this, { low, high });
  }

  // Down from the largest error, by two decades at least and five at most.
  static fitting(errors) {
    const finite = errors.filter((error) => error > 0 && error < Infinity);
    const high = Math.max(0, ...finite);
    return new HeatScale(clamp(Math.min(...finite), high / 1e5, high / 100), high);
  }

  colour(error) {
    if (error === Infinity) return theme.colour("special");
    if (!(error > 0)) return theme.colour("sunken");
    return theme.heat(Math.log(error / this.low) / Math.log(this.high / this.low) || 0);
  }
}

// A cleared context in CSS pixels, sharp on any screen.
function freshContext(canvas) {
  const ratio = devicePixelRatio;
  canvas.width = Math.round(canvas.clientWidth * ratio);
  canvas.height = Math.round(canvas.clientHeight * ratio);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.scale(ratio, ratio);
  return context;
}

function keepDrawn(canvas, draw) {
  const isStale = () => canvas.width !== Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.width = 0;
  new ResizeObserver(() => isStale() && draw()).observe(canvas);
  theme.listeners.push(() => {
    canvas.width = 0; // one that is folded away is drawn when it shows again
    draw();
  });
}
