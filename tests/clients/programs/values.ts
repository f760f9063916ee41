// It is only type-checked: what the log can hold compiles, and each expected error must be one.

import type { Handler, Json, Leader, Room, Task, TaskFailed, TaskHandle } from "roomlog";

interface Order {
  readonly id: string & { brand: "order" };
  note?: string;
  lines: readonly { count: bigint; tags: [string, number?] }[];
  byName: Record<string, Order | null>;
  extra: unknown;
}
type Tree = string | number | null | Tree[] | { [key: string]: Tree };
type Outcome = { ok: true; order: Order } | { ok: false; why: string };
enum Colour {
  Red,
}
declare class Money {
  cents: number;
  add(other: Money): Money;
}
declare const a: <T>() => T;
/** Compiles only if `given` is exactly a `T`. */
declare const is: <T>() => <U>(
  given: U,
  ...same: (<V>() => V extends T ? 1 : 2) extends <V>() => V extends U ? 1 : 2 ? [] : [never]
) => void;

export async function accepted(room: Room, task: Task<Order>) {
  is<Order>()(await task.step("interface", () => task.payload));
  is<Order[]>()(await task.step("async", async () => [task.payload]));
  is<Outcome>()(await task.step("union", async () => a<Outcome>()));
  is<Tree>()(await task.step("recursive", () => a<Tree>()));
  is<null>()(await task.step("void", () => a<() => void>()()));
  is<null>()(await task.step("async void", async () => {}));
  is<unknown>()(await task.step("unknown", () => a<Promise<unknown>>()));
  is<string | null>()(await task.step("optional", () => task.payload.note));
  is<{ n: number; at: string }>()(await task.step("literal", (at) => ({ n: 1, at })));
  is<boolean>()(await task.step("boolean", async () => a<boolean>()));
  is<string>()(await task.step("either", () => a<string | Promise<string>>()));
  is<Order>()(await task.step("once", () => task.payload, { reconcile: () => a<Order | null>() }));
  await task.step("any", () => JSON.parse("1"));
  await task.step("others", () => [Colour.Red, 2n ** 64n, a<object>(), { colour: undefined }]);
  await task.step("never", () => Promise.reject(new Error()));
  is<number>()(await (await room.submit<Order, number>("price", task.payload)).result());
  await Promise.all([room.announce(), room.announce(a<unknown>()), room.announce(a<Outcome>())]);
  await room.send("order", task.payload);
  is<number>()((await room.update<number>("count", (old) => (old ?? 0) + 1)).value);
  const typed: Handler<Order, Order> = (task) => task.payload;
  await room.work({ typed, loose: (task) => task.id, none: async () => {}, any: a<Handler>() });
  await room.work(a<Record<string, Handler<Tree, Tree>>>());
}

/** A generic function passes the check on to its callers. */
export function once<T extends Json<T>>(task: Task, effect: () => Promise<T>) {
  return task.step("once", effect, { once: true });
}

export async function gathered<R>(task: Task, order: TaskHandle<Order>, other: TaskHandle<R>) {
  is<[Order, R]>()(await task.gather([order, other]));
  is<R[]>()(await task.gather(a<readonly TaskHandle<R>[]>()));
  is<Order[]>()(await task.gather(new Map([["first", order]]).values()));
  is<(Order | number)[]>()(await task.gather(a<(TaskHandle<Order> | TaskHandle<number>)[]>()));
  is<[Order | TaskFailed]>()(await task.gather([order], { returnExceptions: true }));
}

export function serve<Payload, Result>(room: Room, handler: Handler<Payload, Result>) {
  return room.work(handler as Handler);
}

export async function refused(room: Room, leader: Leader, task: Task) {
  const when = new Date();
  // @ts-expect-error
  await task.step("date", () => when);
  // @ts-expect-error
  await task.step("map", async () => new Map<string, number>());
  // @ts-expect-error
  await task.step("deep", async () => ({ orders: [{ tags: new Set<string>() }] }));
  // @ts-expect-error
  await task.step("class", () => new Money());
  // @ts-expect-error
  await task.step("optional", () => a<{ at?: Date }>());
  // @ts-expect-error
  await task.step("union", () => a<number | Uint8Array>());
  // @ts-expect-error
  await task.step("not awaited", () => ({ count: Promise.resolve(1) }));
  // @ts-expect-error
  await task.step("function", () => () => 1);
  // @ts-expect-error
  await once(task, async () => when);
  // @ts-expect-error
  await room.work(async () => ({ when }));
  // @ts-expect-error
  await room.work({ good: () => 1, bad: (task) => new Set([task.id]) });
  // @ts-expect-error
  await room.work({ bad: (task: Task<{ when: Date }>) => task.payload.when.getTime() });
  // @ts-expect-error
  await room.submit("named", { when });
  // @ts-expect-error
  await room.submit<Money, number>("named", new Money());
  // @ts-expect-error
  await room.announce([when]);
  // @ts-expect-error
  await task.spawn("child", when, { key: 1 });
  // @ts-expect-error
  await task.emit({ when });
  // @ts-expect-error
  await room.task("t").signal("go", when);
  // @ts-expect-error
  await room.put("key", when, { version: 0 });
  // @ts-expect-error
  await room.update("key", () => when);
  // @ts-expect-error
  await room.send("chat", { when });
  // @ts-expect-error
  await room.propose("Go?", ["ann"], { withinSeconds: 1, payload: when });
  // @ts-expect-error
  await room.barrier("ready").checkin(when);
  // @ts-expect-error
  await leader.directive(when);
}
