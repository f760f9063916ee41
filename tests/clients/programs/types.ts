// It is only type-checked: each expected error must be one.

import type { Room, Task } from "roomlog";

export async function misuse(room: Room, task: Task<{ text: string }>) {
  // @ts-expect-error a step has its effect's type
  const text: string = await task.step("count", async () => task.payload.text.length);
  // @ts-expect-error a payload has no type until the handler names one
  void room.work((untyped) => untyped.payload.text);
  // @ts-expect-error what is reconciled has the effect's type
  await task.step("send", () => "sent", { reconcile: () => new Date() });
  // @ts-expect-error a child needs a key
  await task.spawn("count", text, {});
  // @ts-expect-error failures are among the results
  const counts: number[] = await task.gather([room.task<number>("t")], { returnExceptions: true });
  // @ts-expect-error a write names the version that it replaces
  await room.put("counts", counts, {});
  // @ts-expect-error the client's insides are no part of its types
  void room.task("t").until;
}
