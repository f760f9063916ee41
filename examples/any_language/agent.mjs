// A member of the team in Node, on the client in clients/typescript. It counts the words in tasks
// until the barrier "counted" releases, and then votes on the proposal "publish".
//
//   ROOMLOG_GATEWAY=http://127.0.0.1:8750 ROOMLOG_TOKEN=$(roomlog auth issue node-1) node agent.mjs
import { join } from "roomlog";

async function countWords(task) {
  const count = () => task.payload.text.split(/\s+/).filter(Boolean).length;
  const words = await task.step("count", count);
  console.log(`${JSON.stringify(task.id)}: ${words} words`);
  return words;
}

const room = await join(process.env.ROOMLOG_ROOM ?? "words", { capabilities: ["count", "node"] });
const counted = new AbortController();
const working = room.work(countWords, { stop: counted.signal });
await room.barrier("counted").checkin();
counted.abort();
await working;

for await (const proposal of room.proposals()) {
  await proposal.vote("yes");
  console.log(`publish: ${await proposal.result()}`);
  break;
}
await room.leave();
