// Keeps the view in the URL's fragment, so that a link, a reload and Back all show it again.

const SETTLING = 200; // ms. Browsers limit how often the history may change.

class Address {
  constructor(onChange) {
    this.isOwn = location.protocol !== "about:"; // a notebook's frame has no URL
    addEventListener("popstate", () => {
      clearTimeout(this.timer);
      this.gesture = this.pending = undefined;
      onChange();
    });
  }

  read() {
    return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  }

  // A run of one `gesture`, such as typing, makes one entry in the history.
  write(state, gesture) {
    if (!this.isOwn) return;
    const given = Object.entries(state).filter(([, value]) => (value ?? "") !== "");
    const hash = `#${new URLSearchParams(given)}`;
    clearTimeout(this.timer);
    if (gesture && gesture === this.gesture) {
      this.pending = hash;
      this.timer = setTimeout(() => this.settle(), SETTLING);
      return;
    }
    this.settle();
    if (hash === location.hash) return;
    this.gesture = gesture;
    history.pushState(null, "", hash);
  }

  settle() {
    if (this.pending) history.replaceState(null, "", this.pending);
    this.pending = undefined;
  }
}
