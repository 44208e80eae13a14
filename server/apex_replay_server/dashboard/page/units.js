// Numbers as people read them. What is not known is a dash.

const known = (spell) => (value) => (Number.isFinite(value) ? spell(value) : "–");
const digits = (value, count = 3) => String(Number(value.toPrecision(count)));

function scaled(value, units) {
  const [unit, scale] = units.find(([, size]) => value >= 0.9995 * size) ?? units.at(-1);
  return digits(value / scale) + unit;
}

export const whole = known((value) => Math.round(value).toLocaleString("en-US"));

export const count = known((value) =>
  value < 1 ? digits(value, 2) : scaled(value, [["B", 1e9], ["M", 1e6], ["k", 1e3], ["", 1]]),
);

export const size = known((bytes) =>
  scaled(bytes, [[" TB", 1e12], [" GB", 1e9], [" MB", 1e6], [" kB", 1e3], [" B", 1]]),
);

export const duration = known((seconds) => {
  const units = [["d", 86400, 2], ["h", 3600, 1], ["min", 60, 1], ["s", 1, 1], ["ms", 1e-3, 0]];
  const [unit, scale] = units.find(([, size, from]) => seconds >= from * size) ?? units.at(-1);
  const value = seconds / scale;
  return `${value < 10 ? digits(value, 2) : Math.round(value)} ${unit}`;
});

export const real = known((value) =>
  value && (value < 1e-3 || value >= 1e5)
    ? Number(value.toPrecision(3)).toExponential().replace("+", "")
    : digits(value, Math.max(3, `${Math.round(value)}`.length)),
);

export const percent = known((share) =>
  share > 0 && share < 1e-4 ? "<0.01%" : `${digits(100 * share, share < 0.995 ? 2 : 3)}%`,
);

export const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { hourCycle: "h23" });

export const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
