import { useId, type ReactNode } from "react";

type Props = { title: string; tag?: string; description: ReactNode; isWide?: boolean; children: ReactNode };

export function Card({ title, tag, description, isWide, children }: Props): ReactNode {
  const titleId = useId();
  return (
    <article className={isWide ? "card wide" : "card"} aria-labelledby={titleId}>
      <header>
        <h3 id={titleId}>{title}</h3>
        {tag && <span className="tag">{tag}</span>}
        <p>{description}</p>
      </header>
      {children}
    </article>
  );
}
