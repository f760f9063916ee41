// JSON with exact integers. One that a double cannot hold is a bigint, in both directions.
// Node 20's JSON cannot read or write a number's own text, so it crosses as a marked string.

import { randomUUID } from "node:crypto";
import { wellFormed } from "./wire.js";

/** A bound, as in `T extends Json<T>`, that every type meets if the log can hold its values. */
export type Json<T> = [T] extends [Plain<T>] ? unknown : Plain<T>;

type NotJson = "JSON cannot hold a Date, Map, Set, function or object with methods: use plain data";

/** `T`, with `NotJson` in place of each part that would come back as something else. */
type Plain<T> = unknown extends T
  ? unknown
  : // biome-ignore lint/suspicious/noConfusingVoidType: a function may return nothing
    T extends string | number | bigint | boolean | null | undefined | void
    ? T
    : // biome-ignore lint/complexity/noBannedTypes: a class is a function too
      T extends Function | symbol | Date | { [Symbol.toStringTag]: string }
      ? NotJson
      : T extends readonly (infer Item)[]
        ? readonly Plain<Item>[]
        : { [Key in keyof T]: Plain<T[Key]> };

const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}([^"]+)"`, "g");

export function parse(text: string): unknown {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  let inString = false;
  // An escape, a quote, or a whole integer of 16 digits or more.
  const quoted = text.replace(/\\.|"|(?<![\d.eE+-])-?\d{16,}(?![\d.eE])/g, (found) => {
    if (found === '"') inString = !inString;
    if (inString || found === '"' || Number.isSafeInteger(Number(found))) return found;
    return `"${MARK}${found}"`;
  });
  if (quoted === text) return JSON.parse(text);
  return JSON.parse(quoted, (_, value) =>
    typeof value === "string" && value.startsWith(MARK) ? BigInt(value.slice(MARK.length)) : value,
  );
}

/**
 * Throws a `TypeError` for a value that would come back as another, such as a Date or NaN.
 * Text becomes valid Unicode: all of it, or with `only`, that under those top-level keys.
 */
export function stringify(whole: unknown, only?: readonly string[]): string {
  let mend = !only;
  function replace(this: Record<string, unknown>, key: string): unknown {
    if (only && this === whole) mend = only.includes(key);
    const value = this[key]; // as it was before any toJSON
    if (typeof value === "string") return mend ? mendAndWarn(value) : value;
    if (typeof value === "bigint") return MARK + value;
    if (!isJson(value)) {
      const what = typeof value === "number" ? value : `a ${Object(value).constructor?.name}`;
      throw new TypeError(`${key ? `"${key}"` : "the value"} is ${what}, which JSON cannot hold`);
    }
    // Written out in digits, a large double would be read as an exact integer.
    const large = Number.isInteger(value) && !Number.isSafeInteger(value);
    return large ? MARK + (value as number).toExponential() : value;
  }
  return JSON.stringify(whole ?? null, replace).replace(MARKED, "$1");
}

let warned = false;

function mendAndWarn(text: string): string {
  const whole = wellFormed(text);
  if (whole !== text && !warned) {
    warned = true;
    console.warn("roomlog: half a surrogate pair is not Unicode text, and became U+FFFD");
  }
  return whole;
}

function isJson(value: unknown): boolean {
  if (typeof value === "number") return Number.isFinite(value);
  if (typeof value === "function" || typeof value === "symbol") return false;
  if (typeof value !== "object" || value === null || Array.isArray(value)) return true;
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/** `value` as a reader of the log gets it. */
export const copy = (value: unknown) => parse(stringify(value));
